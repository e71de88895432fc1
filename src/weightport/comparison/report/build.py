"""`compare`: from two traces to a `Comparison`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from weightport.comparison.arrays.numerics import HALF_PRECISIONS
from weightport.comparison.pairing.calls import Pairing
from weightport.comparison.pairing.links import Link
from weightport.comparison.pairing.runs import Run, Use
from weightport.comparison.pairing.torch_attention import unfold
from weightport.comparison.pairing.weights import WeightIndex
from weightport.comparison.report.results import Comparison, Divergence, ModuleResult, Status
from weightport.comparison.search.divergence import Search, Verdict
from weightport.tracing import Call, Trace, TraceError

if TYPE_CHECKING:
    from weightport.storage.addresses import Address


def compare(reference: Trace | Address, port: Trace | Address) -> Comparison:
    """Find the first module where a port departs from its reference, and why. Each is a trace, or a saved one.

    >>> import torch, weightport as wp
    >>> def model(eps):
    ...     return torch.nn.Sequential(torch.nn.Identity(), torch.nn.LayerNorm(8, eps=eps))
    >>> run = lambda model: model(torch.arange(32.0).reshape(4, 8) ** 2 / 1000)
    >>> first = compare(wp.trace(model(1e-5), run), wp.trace(model(1e-6), run)).first
    >>> first.path, first.cause.kind
    ('1', 'epsilon')
    """
    with ExitStack() as files, np.errstate(all="ignore"):
        search = Search(Pairing(_run(reference, "reference", files), _run(port, "port", files)))
        return _report(search)


def _run(source: Trace | Address, role: str, files: ExitStack) -> Run:
    if isinstance(source, str | os.PathLike):
        source = Trace.open(source)
        files.callback(getattr(source.weights, "close", lambda: None))
    if not isinstance(source, Trace):
        raise TraceError(
            f"The {role} is a {type(source).__name__}, not a trace or the path of one. "
            "Record it with `weightport.trace(model, run)`."
        )
    run = Run(unfold(source))
    if not run.outputs(None):
        raise TraceError(
            f"The {role}'s trace has no output to compare. Make `run` return the model's result, and set no `limit`."
        )
    return run


def _report(search: Search) -> Comparison:
    pairing, port = search.pairing, search.port
    outputs = [*search.matching_outputs, *search.differing_outputs]
    compared = {id(link.port.array) for link in outputs}
    theirs, ours = pairing.reference_weights, pairing.port_weights
    has_weights = bool(theirs.hashes and ours.hashes)
    modules = tuple(_module_results(search))
    tolerances = [module.tolerance for module in modules if module.tolerance]
    return Comparison(
        first=_divergence(search, search.verdict) if search.verdict else None,
        output_error=max(link.error for link in outputs),
        modules=modules,
        uncompared_outputs=tuple(use.name for use in port.outputs(None) if id(use.array) not in compared),
        unmatched_weights=_orphans(ours, theirs) if has_weights else (),
        unused_weights=_orphans(theirs, ours) if has_weights else (),
        frameworks=(pairing.reference.trace.framework, port.trace.framework),
        precision=next((name for name, gap in HALF_PRECISIONS.items() if gap == pairing.spacing), "float32"),
        resolution=max(*tolerances, *map(search.checks.tolerance, outputs), 0.0),
    )


def _orphans(index: WeightIndex, other: WeightIndex) -> tuple[str, ...]:
    return tuple(map(str, index.orphans(other)))


def _divergence(search: Search, verdict: Verdict) -> Divergence:
    module, link, finding = verdict.module, verdict.link, verdict.finding
    overlaid = link.overlaid()
    return Divergence(
        path=module.path if module else "",
        type=module.type if module else "",
        reference_path=_reference_path(search.pairing, module, [link]) if module else "",
        fault=finding.fault if finding else "weights" if verdict.evidence.misplaced else "code",
        cause=finding.cause if finding else None,
        where=_where(search, link, module),
        error=link.error,
        largest_difference=float(np.abs(np.subtract(*overlaid)).max()) if overlaid else None,
        input_error=_input_error(search, module) if module else None,
        tolerance=search.checks.tolerance(link),
    )


def _where(search: Search, link: Link, module: Call | None) -> str:
    use = link.port
    name = f" {use.name!r}" if use.name else ""
    if use.call is None:
        place = f"the run's result{name}"
    elif use.is_output and use.call is module:
        place = f"its output{name}"
    elif not use.is_output and module and search.port.author(use) is module:
        place = f"the input{name} that it gives to {use.call.path}"
    else:
        place = f"the {'output' if use.is_output else 'input'}{name} of {use.call.path or 'the model'}"
    shapes = f", of shape {list(use.array.shape)} against {list(link.reference.array.shape)}"
    return place if link.alignment else place + shapes


def _module_results(search: Search) -> Iterator[ModuleResult]:
    verdict, port = search.verdict, search.port
    for call in port.calls_by_end:
        links = [link for use in port.outputs(call) for link in _compared(search, use)]
        worst = max(links, key=lambda link: link.error, default=None)
        status: Status = "not compared"
        if worst:
            status = "agrees" if search.checks.holds(worst) else "differs"
        if verdict and call is verdict.module:
            status, worst = "first", verdict.link
        yield ModuleResult(
            path=call.path,
            type=call.type,
            status=status,
            reference_path=_reference_path(search.pairing, call, links),
            shape=next((use.array.shape for use in port.outputs(call)), None) if not worst else worst.port.array.shape,
            reference_shape=worst.reference.array.shape if worst else None,
            layout=worst.layout.describe() if worst and worst.layout else "",
            input_error=_input_error(search, call),
            error=worst.error if worst else None,
            tolerance=search.checks.tolerance(worst) if worst else None,
        )


def _compared(search: Search, use: Use) -> list[Link]:
    """An array's links, without those that the search set aside as another quantity than the reference's."""
    verdict = search.verdict
    is_before_fault = verdict is None or search.port.origin(use).time < search.port.origin(verdict.link.port).time
    return [link for link in search.pairing.links(use) if not (is_before_fault and link in search.checks.unexplained)]


def _input_error(search: Search, call: Call) -> float | None:
    errors: Iterable[float] = (link.error for use in search.port.inputs(call) for link in _compared(search, use))
    return max(errors, default=None)


def _reference_path(pairing: Pairing, call: Call, links: list[Link]) -> str | None:
    counterparts = pairing.counterparts[call]
    if counterparts:
        shown = counterparts if call in pairing.port.layers else counterparts[:1]
        return " + ".join(dict.fromkeys(other.path for other in shown))
    authors = (pairing.reference.author(pairing.reference.origin(link.reference)) for link in links)
    return next((author.path for author in authors if author), None)
