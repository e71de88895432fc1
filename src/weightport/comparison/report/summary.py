"""A comparison as text that fits on a screen."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from weightport.core.names import fold, printable

if TYPE_CHECKING:
    from weightport.comparison.report.results import Comparison, Divergence, ModuleResult

_WIDTH = 110
_BEFORE, _AFTER = 4, 2
_MOST_NAMES = 4
_FAULTS = {"weights": "its weights", "code": "its code", "input": "the input of the runs"}


def summarize(comparison: Comparison) -> str:
    lines = [headline(comparison)]
    if comparison.first:
        lines += ["", *_labelled(facts(comparison.first)), "", *_neighbourhood(comparison.modules)]
    lines += [
        "",
        *_labelled({**totals(comparison), **{label: _brief(names) for label, names in gaps(comparison).items()}}),
    ]
    return "\n".join(map(printable, lines)).replace("\n\n\n", "\n\n")


def headline(comparison: Comparison) -> str:
    first = comparison.first
    if first is None:
        is_half = comparison.precision != "float32"
        return "The port matches the reference" + (f", as far as {comparison.precision} can show." if is_half else ".")
    if first.fault == "input":
        return "The two runs were given different inputs."
    return f"The port first differs in {module_name(first.path)}" + (f" ({first.type})." if first.type else ".")


def facts(first: Divergence) -> dict[str, str]:
    size = f"relative error {number(first.error)} (rounding explains up to {number(first.tolerance)})"
    if first.largest_difference is not None:
        size += f", largest difference {first.largest_difference:.2g}"
    found = {
        "cause": first.cause or "None of the known causes reproduces the port's values.",
        "at fault": _FAULTS[first.fault],
        "wrong": f"{first.where}: {size}",
    }
    if first.input_error is not None:
        agreement = "agrees" if first.input_error <= first.tolerance else "is already off"
        found["input"] = f"{agreement}: relative error {number(first.input_error)}"
    if first.reference_path is not None and first.fault != "input":
        found["reference"] = module_name(first.reference_path)
    return found


def totals(comparison: Comparison) -> dict[str, str]:
    count = len(comparison.modules)
    found = {
        "output": f"relative error {number(comparison.output_error)}",
        "compared": f"{round(comparison.coverage * count)} of {count} module calls ({comparison.coverage:.0%})",
    }
    if comparison.ok:
        found["precision"] = (
            f"{comparison.precision}: no module's output is off by more than {number(comparison.resolution)}"
        )
    if comparison.ok and comparison.precision != "float32":
        found["precision"] += ". A smaller fault in code may pass; runs in float32 show one 1,000 times smaller."
    return found


def gaps(comparison: Comparison) -> dict[str, list[str]]:
    """What could not be compared, with numbered names folded into patterns."""
    found = {
        "modules with no twin": comparison.uncompared,
        "outputs with no twin": comparison.uncompared_outputs,
        "weights only in the port": comparison.unmatched_weights,
        "weights only in the reference": comparison.unused_weights,
    }
    return {label: list(fold(map(module_name, names))) for label, names in found.items() if names}


def module_name(path: str) -> str:
    return path or "the model itself"


def number(error: float | None) -> str:
    if error is None:
        return "-"
    return "0" if error == 0 else "NaN or infinite" if error == float("inf") else f"{error:.1e}"


def _labelled(entries: dict[str, str]) -> Iterator[str]:
    width = max(map(len, entries)) + 2
    for label, text in entries.items():
        indents = {"initial_indent": f"  {label:<{width}}", "subsequent_indent": " " * (width + 2)}
        yield from textwrap.wrap(printable(text), _WIDTH, break_on_hyphens=False, **indents)  # type: ignore[arg-type]


def _neighbourhood(modules: tuple[ModuleResult, ...]) -> Iterator[str]:
    """A table of the calls that ended just before and after the first wrong one."""
    place = next((index for index, module in enumerate(modules) if module.status == "first"), None)
    if place is None:
        return
    nearby = modules[max(place - _BEFORE, 0) : place + _AFTER + 1]
    rows = [(" ", "port", "reference", "error")]
    for module in nearby:
        reference = "-" if module.reference_path is None else module_name(module.reference_path)
        rows.append(
            (">" if module.status == "first" else " ", module_name(module.path), reference, number(module.error))
        )
    cells = [[_shortened(printable(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()


def _shortened(text: str) -> str:
    room = _WIDTH // 2 - 10
    return text if len(text) <= room else "..." + text[3 - room :]


def _brief(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
