"""`weightport.infer`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Unpack

from weightport.core.errors import WeightportError
from weightport.inference.hints import Hints
from weightport.inference.layers.layer import Layer, Part
from weightport.inference.layers.side import Side
from weightport.inference.layers.stacks import unstacked
from weightport.inference.matches.findings import Finding
from weightport.inference.matches.match import Match
from weightport.inference.with_runs.guesser import Guesser
from weightport.inference.with_runs.moves import HeadSizes
from weightport.inference.with_runs.probes import probes_of
from weightport.inference.with_runs.runner import Runner
from weightport.inference.with_runs.search import Search
from weightport.inference.with_runs.source_names import source_names
from weightport.inference.with_runs.trials import Trials
from weightport.inference.with_runs.usage import Usage
from weightport.inference.with_runs.verifier import Verifier
from weightport.inference.without_runs import pairing
from weightport.inference.without_runs.doubts import Doubts
from weightport.inference.writing.writer import Writer
from weightport.recipes import Recipe, RecipeLike
from weightport.sources.open import OpenOptions, borrow
from weightport.tensors.checkpoint import Checkpoint
from weightport.tracing import Trace

Run = Callable[[Any], Any]


class InferenceError(WeightportError, ValueError):
    """The arguments give inference nothing to work with."""


def infer(
    source: Any,
    into: Any,
    *,
    reference: Trace | str | os.PathLike[str] | None = None,
    run: Run | None = None,
    hints: RecipeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Recipe:
    """Work out the recipe that turns `source` into the weights of `into`, which is left as it is.

    `reference` is a trace of the source's model, and `run` calls `into` on the same input. With both, rules are
    verified by activations. Without, `into` may be a checkpoint too, and what headers cannot settle is marked as
    guessed. `hints` are rules to take as given.

    >>> import numpy as np
    >>> print(infer({"fc.weight": np.ones((2, 3))}, {"dense.kernel": np.ones((3, 2))}).rules[0])
    inferred, rule 1: fc.weight -> dense.kernel (transpose)
    """
    if (reference is None) != (run is None):
        raise InferenceError("Give both `reference` (a trace of the source's model) and `run`, or neither.")
    if run is not None and _is_stored(into):
        raise InferenceError("With `run`, `into` must be a live model or its parameters, not a checkpoint.")
    with ExitStack() as files:
        sides = _side(source, files, options), _side(into, files, {})
        given = Hints.bind(hints, sides[0].tensors, sides[1].tensors)
        if reference is None or run is None:
            return _from_headers(*sides, given)
        trace = reference if isinstance(reference, Trace) else Trace.open(reference)
        return _from_runs(*sides, given, trace, Runner(into, run, sides[0].tensors, given.tensors))


def _is_stored(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Checkpoint)


def _side(source: Any, files: ExitStack, options: OpenOptions) -> Side:
    side = Side.of_file(files.enter_context(borrow(source, **options))) if _is_stored(source) else Side.of_model(source)
    if not side.tensors:
        raise InferenceError(
            f"{side.tensors.origin} holds no tensors. If it is a model that builds lazily, call it once."
        )
    return side


def _parts(source: Side, target: Side, hints: Hints) -> tuple[list[Part], list[Part]]:
    """What is left to match. A tie in the target is filled through its first name."""
    settled = {target.ties.get(name, name) for name in hints.targets}
    return source.parts(without=hints.sources), target.parts(without=settled.union(target.ties))


def _from_headers(source: Side, target: Side, hints: Hints) -> Recipe:
    ours, theirs = _parts(source, target, hints)
    sources, targets = source.layers(unstacked(ours, theirs)), target.layers(unstacked(theirs, ours))
    findings = Doubts(pairing.choose(sources, targets), sources, source, target).findings()
    is_incomplete = any(not finding.match.sources for finding in findings)
    contested = source.tensors.keys() if is_incomplete else _contested(findings)
    comment = "Inferred from names and shapes, with no run. Check the rules that are marked as guessed."
    return Writer(source, target, hints, contested).recipe(findings, comment)


def _from_runs(source: Side, target: Side, hints: Hints, reference: Trace, runner: Runner) -> Recipe:
    survey = runner.survey()
    names = source_names(reference, source.tensors)
    own_names = {name: target.ties.get(name, name) for name in target.tensors}
    usages = Usage(reference, names, runner.source_values), Usage(survey, own_names, runner.own_values)
    ours, theirs = (usage.sliced(parts) for usage, parts in zip(usages, _parts(source, target, hints), strict=True))
    sources = usages[0].source_layers(unstacked(ours, theirs))
    targets = usages[1].target_layers(unstacked(theirs, ours))

    trials = Trials(
        runner, Guesser(sources, targets, _by_names(sources, targets)), probes_of(survey, targets), reference
    )
    findings = Verifier(trials, Search(trials, HeadSizes.seen_in(reference, survey)).solve()).findings()
    idle = source.tensors.keys() - names.values()
    return Writer(source, target, hints, _contested(findings), idle).recipe(
        findings, "Inferred by running both models."
    )


def _by_names(sources: Sequence[Layer], targets: Sequence[Layer]) -> dict[Layer, Match]:
    if not any(layer.is_loose for layer in targets):
        return {}
    return {layer: choice.match for choice in pairing.choose(sources, targets) for layer in choice.match.targets}


def _contested(findings: Sequence[Finding]) -> set[str]:
    """The source tensors that the alternatives to some guess would use."""
    sources = (source for finding in findings for match in finding.alternatives for source in match.sources)
    return {part.weight.name for source in sources for part in source.parts.values()}
