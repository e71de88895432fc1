"""Weights that hold the wrong values: another tensor's, their initial ones, or altered ones."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

import numpy as np

from weightport.comparison.arrays.layouts import Alignment, squeezed
from weightport.comparison.arrays.numerics import RELATED, double, relative_error, single
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.pairing.links import overlay
from weightport.comparison.pairing.misplaced_weights import own_weights
from weightport.tracing import Call, Weight

RESHAPED = (
    "The weight is wrongly reshaped: {} has the right values in the wrong places. "
    "A reshape does not move axes: permute them into the port's order first."
)


def swapped(evidence: Evidence) -> Finding | None:
    theirs, ours = evidence.pairing.reference_weights, evidence.pairing.port_weights
    for stray, due in mismatches(evidence):
        held = [] if stray in ours.constants else ours.twins(stray, theirs)
        if held and ours.is_within(stray, theirs, held) and stray not in theirs.twins(due, ours):
            elsewhere = [other for other in theirs.twins(due, ours) if due not in theirs.constants]
            where = f", which is in {elsewhere[0]}" if elsewhere else ""
            text = (
                f"{'Swapped weights' if elsewhere else 'Weights mixed up'}: {stray} holds the reference's {held[0]} "
                f"in place of its {due}{where}. Check the order of the layers and the names in the mapping."
            )
            return blame_weight(evidence, stray, "swapped", text)
    return None


def never_loaded(evidence: Evidence) -> Finding | None:
    theirs, ours = evidence.pairing.reference_weights, evidence.pairing.port_weights
    pairs = list(mismatches(evidence))
    # A port that computes one weight from the reference's (folding a norm in, say) may compute its others too.
    if not pairs or any(_is_derived(ours.run.read(stray), theirs.run.read(due)) for stray, due in pairs):
        return None
    strays = list(dict.fromkeys(stray for stray, _ in pairs))
    if any(stray not in ours.constants and ours.twins(stray, theirs) for stray in strays):
        return None
    if evidence.is_quiet and not all(_may_go_unnoticed(evidence, stray) for stray in strays):
        return None  # Unrelated values that give the right result were computed for another formula.
    states = [
        f"{stray} is still all {float(ours.run.read(stray).flat[0]):g}"
        if stray in ours.constants
        else f"{stray} has none of the reference's values"
        for stray in strays
    ]
    text = f"Never loaded: {'; '.join(states)}. Add what is missing to the mapping, and load strictly."
    return blame_weight(evidence, strays[0], "never_loaded", text)


def _may_go_unnoticed(evidence: Evidence, stray: Weight) -> bool:
    """Whether it holds the zeros or ones of a new layer, or is the bias of a layer whose matrix is right."""
    index, shape = evidence.pairing.port_weights, evidence.pairing.port.shape
    loaded = (weight for weight in index.run.weights(evidence.module) if weight not in evidence.misplaced.strays)
    is_bias = len(squeezed(shape(stray))) == 1 and any(len(squeezed(shape(weight))) > 1 for weight in loaded)
    return stray in index.constants or is_bias


def reshaped_for_transposed(evidence: Evidence) -> Finding | None:
    """For weights that plain code uses, where no layer can be replayed: the axes were exchanged but the values not."""
    theirs, ours = evidence.pairing.reference_weights, evidence.pairing.port_weights
    visible = evidence.precision.visible
    for call in ours.run.lineage(evidence.module) if not evidence.pairing.must_match(evidence.link.port) else ():
        for weight in (weight for weight in ours.run.weights(call) if weight not in ours.constants):
            for twin in ours.twins(weight, theirs):
                mine, other = squeezed(ours.run.shape(weight)), squeezed(theirs.run.shape(twin))
                is_permuted = mine != other and sorted(mine) == sorted(other)
                if is_permuted and relative_error(ours.run.read(weight), theirs.run.read(twin)) <= visible:
                    return blame_weight(evidence, weight, "reshaped", RESHAPED.format(weight))
    return None


def rearranged(evidence: Evidence) -> Finding | None:
    """A weight that is no transposition of its twin, but becomes one once a known mistake is undone."""
    theirs, ours = evidence.pairing.reference_weights, evidence.pairing.port_weights
    for weight in own_weights(evidence.pairing, evidence.module, inner=True):
        twins = theirs.holders.get(ours.hashes[weight], [])
        if len(twins) != 1 or weight in ours.constants:
            continue
        mine, other = (np.squeeze(values) for values in (ours.run.read(weight), theirs.run.read(twins[0])))
        if mine.ndim < 2 or _is_transposition(mine, other, evidence):
            continue
        is_kernel = len(ours.run.shape(weight)) > 2 and any("conv" in (call.kind or "") for call in ours.owners[weight])
        if is_kernel and any(_is_transposition(np.flip(mine, axis), other, evidence) for axis in range(mine.ndim)):
            text = f"The kernel {weight} is flipped along a spatial axis. Reverse it as you load it."
            return blame_weight(evidence, weight, "flipped", text)
        if mine.ndim == 2 and _is_transposition(mine.reshape(mine.shape[::-1]), other, evidence):
            return blame_weight(evidence, weight, "reshaped", RESHAPED.format(weight))
    return None


def _is_transposition(first: np.ndarray, second: np.ndarray, evidence: Evidence) -> bool:
    orders = (order for order in permutations(range(first.ndim)) if first.transpose(order).shape == second.shape)
    return any(relative_error(first.transpose(order), second) <= evidence.precision.visible for order in orders)


def blame_weight(evidence: Evidence, weight: Weight, kind: str, text: str) -> Finding:
    return Finding(kind, text, fault="weights", module=_nearest(evidence, evidence.pairing.port_weights.owners[weight]))


def _nearest(evidence: Evidence, owners: list[Call]) -> Call:
    """Of the calls that use a weight, the last to begin before the step."""
    port, time = evidence.pairing.port, evidence.link.port.time
    begun = [call for call in owners if all(use.time <= time for use in port.inputs(call))]
    return (begun or owners[:1])[-1]


def altered(evidence: Evidence) -> Finding | None:
    for stray, due in mismatches(evidence):
        ours, theirs = evidence.pairing.port.read(stray), evidence.pairing.reference.read(due)
        found = overlay(ours, theirs)
        if not found or not evidence.precision.visible / 2 < found.error < RELATED:
            continue
        text = (
            f"Other values: {stray} is near the reference's {due} but not equal to it (relative error "
            f"{found.error:.1e}). Load both models from the same checkpoint, and check what is done to this weight."
        )
        # A right port may fold a gain into the rows or columns of a matrix, and then something else makes up for it.
        least = max(found.error, evidence.precision.visible) / 2
        is_decisive = found.target.ndim > 1 and evidence.link.error > least and _error_after_scaling(found) > least
        return replace(blame_weight(evidence, stray, "other_values", text), is_decisive=is_decisive)
    return None


def _error_after_scaling(found: Alignment) -> float:
    """The least error that a factor for each slice along some axis leaves."""
    moved, fixed = single(found.layout.apply(found.source)), single(found.target)
    errors = []
    for axis in range(fixed.ndim):
        others = tuple(other for other in range(fixed.ndim) if other != axis)
        gains = (moved * fixed).sum(others, keepdims=True) / np.square(moved).sum(others, keepdims=True)
        errors.append(relative_error(np.nan_to_num(gains) * moved, fixed))
    return min(errors)


def mismatches(evidence: Evidence) -> Iterator[tuple[Weight, Weight]]:
    """Each stray weight with each missing one that could take its place: of its size, or else fused with others."""
    strays, missing = evidence.misplaced.strays, evidence.misplaced.missing
    theirs, ours = evidence.pairing.reference_weights, evidence.pairing.port_weights
    for stray in strays:
        shape = evidence.pairing.port.shape(stray)
        same_size = [due for due in missing if theirs.hashes[due].size == ours.hashes[stray].size]
        fused = [due for due in missing if _may_be_fused(shape, evidence.pairing.reference.shape(due))]
        is_own = stray in evidence.pairing.port.weights(evidence.module) or evidence.blamed is not None
        yield from ((stray, due) for due in same_size or (fused if is_own else []))


def _may_be_fused(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    smaller, larger = sorted((math.prod(first), math.prod(second)))
    return (len(first) == 1) == (len(second) == 1) and larger <= 16 * smaller


def _is_derived(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Whether a weight shows any trace of the reference's, as it would if it had been scaled, shifted or reordered."""
    if ours.min() == ours.max() or theirs.min() == theirs.max():
        return False
    chance = min(5 / math.sqrt(min(ours.size, theirs.size)), 0.9)
    ours, theirs = (_standardized(values) for values in (ours, theirs))
    for signed in (ours, -ours):
        for view in (signed, signed.T):
            found = overlay(view, theirs)
            if found and abs(np.mean(found.layout.apply(found.source) * found.target)) > max(chance, 0.2):
                return True
    if ours.size != theirs.size:
        return False
    gap = np.abs(np.sort(ours, axis=None) - np.sort(theirs, axis=None)).mean()
    return bool(gap < 0.1 / math.sqrt(ours.size))


def _standardized(values: np.ndarray) -> np.ndarray:
    values = np.nan_to_num(double(values))
    return np.ascontiguousarray((values - values.mean()) / values.std())
