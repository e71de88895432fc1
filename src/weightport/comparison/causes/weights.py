"""Weights that hold the wrong values: another tensor's, their initial ones, or rounded ones."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from weightport.comparison.causes.findings import Finding
from weightport.comparison.links import overlay
from weightport.comparison.numerics import HALF_PRECISIONS, double, rounded
from weightport.comparison.scene import Scene
from weightport.comparison.tallies import Tally, tallies_of_parts
from weightport.core.dtypes import dtype_of
from weightport.tracing import Weight


def swapped(scene: Scene) -> Finding | None:
    theirs, ours = scene.pairing.reference_weights, scene.pairing.port_weights
    for stray, due in _mismatches(scene):
        held = [] if stray in ours.constants else ours.twins(stray, theirs)
        if held and ours.is_within(stray, theirs, held) and stray not in theirs.twins(due, ours):
            elsewhere = [other for other in theirs.twins(due, ours) if due not in theirs.constants]
            where = f", which is in {elsewhere[0]}" if elsewhere else ""
            text = (
                f"{'Swapped weights' if elsewhere else 'Weights mixed up'}: {stray} holds the reference's {held[0]} "
                f"in place of its {due}{where}. Check the order of the layers and the names in the mapping."
            )
            return Finding("swapped", text, fault="weights")
    return None


def never_loaded(scene: Scene) -> Finding | None:
    port, reference = scene.pairing.port, scene.pairing.reference
    kinships: dict[Weight, list[bool]] = {}
    for stray, due in _mismatches(scene):
        kinships.setdefault(stray, []).append(_is_derived(port.read(stray), reference.read(due)))
    ours, theirs = scene.pairing.port_weights, scene.pairing.reference_weights
    # A port that computes one weight from the reference's (folding a norm in, say) may compute its others too.
    if not kinships or any(
        any(derived) or (stray not in ours.constants and ours.twins(stray, theirs))
        for stray, derived in kinships.items()
    ):
        return None
    names = " and ".join(map(str, kinships))
    constant = next((port.read(stray).flat[0] for stray in kinships if stray in ours.constants), None)
    holds = (
        f"is still all {float(constant):g}"
        if len(kinships) == 1 and constant is not None
        else "has none of the reference's values"
    )
    text = (
        f"Never loaded: {names} {holds}."
        if len(kinships) == 1
        else f"Never loaded: {names} have none of the reference's values."
    )
    return Finding("never_loaded", f"{text} Add it to the mapping, and load strictly.", fault="weights")


def rounded_weight(scene: Scene) -> Finding | None:
    for stray, due in _mismatches(scene):
        ours, theirs = scene.pairing.port.read(stray), scene.pairing.reference.read(due)
        for dtype in HALF_PRECISIONS:
            if np.array_equal(rounded(ours, dtype), ours) and _share_values(ours, theirs, dtype):
                text = f"Lower precision: {stray} was rounded to {dtype}. Load it in the reference's dtype."
                return Finding("precision", text, fault="weights")
    return None


def _mismatches(scene: Scene) -> Iterator[tuple[Weight, Weight]]:
    """Each stray weight with each missing one that could take its place: of its size, or else fused with others."""
    strays, missing = scene.misplaced
    theirs, ours = scene.pairing.reference_weights, scene.pairing.port_weights
    for stray in strays:
        shape = scene.pairing.port.shape(stray)
        same_size = [due for due in missing if theirs.tallies[due].size == ours.tallies[stray].size]
        fused = [due for due in missing if _may_be_fused(shape, scene.pairing.reference.shape(due))]
        yield from ((stray, due) for due in same_size or fused)


def _may_be_fused(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    smaller, larger = sorted((math.prod(first), math.prod(second)))
    return (len(first) == 1) == (len(second) == 1) and larger <= 16 * smaller


def _share_values(first: np.ndarray, second: np.ndarray, dtype: str = "float32") -> bool:
    """Whether the smaller array holds the values of the larger, or of a part of it, once both are rounded."""
    smaller, larger = sorted((first, second), key=np.size)
    numpy = dtype_of(dtype).numpy
    return Tally.of(smaller, numpy) in {Tally.of(larger, numpy), *tallies_of_parts(larger, [smaller.size], numpy)}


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
