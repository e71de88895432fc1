"""The two ends of a run: whether the models were given the same input, and whether they returned the same output."""

from __future__ import annotations

import numpy as np

from weightport.comparison.arrays.numerics import RELATED, SINGLE, is_float, is_mask, spacing
from weightport.comparison.pairing.links import Link, closest
from weightport.comparison.pairing.noise import Noise
from weightport.comparison.pairing.runs import Run, Use


def differing_inputs(reference: Run, port: Run) -> list[Link]:
    """Inputs of the same sort that match nothing on the other side. An input that only one side takes is no fault."""
    ours, theirs = _inputs(port), _inputs(reference)
    equal = [(mine, other) for mine in ours for other in theirs if _is_same_input(Link.between(mine, other))]
    ours = [use for use in ours if all(use is not mine for mine, _ in equal)]
    theirs = [use for use in theirs if all(use is not other for _, other in equal)]
    links = [Link.between(mine, other) for mine in ours for other in theirs if _sort_of(mine) == _sort_of(other)]
    return sorted((link for link in links if link.is_whole or not equal), key=lambda link: link.estimate)


def is_slightly_changed(link: Link) -> bool:
    """Whether two inputs are so alike that they were surely meant to be the same."""
    if not link.is_whole or not (overlaid := link.overlaid()) or is_mask(link.port.array):
        return False
    return link.error < RELATED / 5 if is_float(link.port.array) else bool(np.mean(np.equal(*overlaid)) > 0.5)


def _sort_of(use: Use) -> str:
    return "mask" if is_mask(use.array) else "numbers" if is_float(use.array) else "indices"


def compare_outputs(reference: Run, port: Run, noise: Noise) -> tuple[list[Link], list[Link]]:
    """Links between the runs' results: those that match, and those that should but don't."""
    ours, theirs = port.outputs(None), reference.outputs(None)
    if not any(Link.between(mine, other).is_whole for mine in ours for other in theirs):
        ours, theirs = ours + _last_outputs(port), theirs + _last_outputs(reference)
    best = filter(None, (closest(mine, _by_size(mine, theirs), good_enough=noise.level) for mine in ours))
    matching = [link for link in best if _is_same_output(link, noise)]
    unmatched = [mine for mine in ours if all(link.port.array is not mine.array for link in matching)]
    unclaimed = [other for other in theirs if all(link.reference.array is not other.array for link in matching)]
    rest = list(filter(None, (closest(mine, _by_size(mine, unclaimed)) for mine in unmatched)))
    if matching:
        return matching, [link for link in rest if link.is_whole]
    return [], sorted(rest, key=lambda link: not link.is_whole) or [Link.between(ours[0], theirs[0])]


def _inputs(run: Run) -> list[Use]:
    """What the run handed to outermost calls. After the first call, floats are its own work between calls."""
    outermost = run.trace.children(None)
    new = [use for call in outermost for use in run.inputs(call) if run.origin(use) is use]
    first = None if _has_loose_weights(run) else outermost[0]
    return [use for use in new if use.call is first or not is_float(use.array)]


def _has_loose_weights(run: Run) -> bool:
    """Whether the run may have applied weights itself before its first call, as when it calls the layers one by one."""
    owned = {weight.name for call in run.trace.calls for weight in call.weights.values()}
    return not run.trace.calls or bool(run.trace.calls[0].path and run.stored.keys() - owned)


def _is_same_input(link: Link) -> bool:
    if not link.is_whole or not (overlaid := link.overlaid()):
        return False
    if is_mask(link.port.array) and is_mask(link.reference.array):
        ours, theirs = (values == values.flat[0] for values in overlaid)
        return np.array_equal(ours, theirs)
    rounding = max(16 * SINGLE, *(spacing(use.array.dtype) / 2 for use in (link.port, link.reference)))
    return link.error <= rounding


def _last_outputs(run: Run) -> list[Use]:
    return [use for call in run.trace.children(None)[-1:] for use in run.outputs(call)]


def _by_size(use: Use, others: list[Use]) -> list[Use]:
    return sorted(others, key=lambda other: other.array.size != use.array.size)


def _is_same_output(link: Link, noise: Noise) -> bool:
    """Results get less leeway in layout than inner arrays do, since no later step will show a mistake."""
    if not (layout := link.layout) or layout.pairs or link.error > noise.tolerance(link):
        return False
    if window := layout.window:
        is_one_row = window.stop - window.start == 1 and window.axis < len(layout.source) - 1
        is_padded = link.covers_reference and window.start == 0 and window.axis == len(layout.source) - 1
        return window.groups == 1 and not window.merges_earlier_axes and (is_one_row or is_padded)
    return not link.is_scrambled
