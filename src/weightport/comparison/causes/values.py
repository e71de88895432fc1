"""Faults that show in how the port's values relate to the reference's, whatever step made them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from weightport.comparison.causes.findings import Finding
from weightport.comparison.layouts import sample_positions
from weightport.comparison.numerics import HALF_PRECISIONS, SINGLE, is_float, relative_error, rounded, single, spacing
from weightport.comparison.replay.activations import FUNCTIONS, IDENTITY
from weightport.comparison.scene import Scene
from weightport.core.dtypes import dtype_of

_SAMPLE_SIZE = 4096
_RECENT = 6
_FEWEST = 8  # With fewer values than this, a relation may hold by chance.


def dropout(scene: Scene) -> Finding | None:
    if not (pair := _sampled(scene)):
        return None
    for side, (dropped, whole) in (("port", pair), ("reference", pair[::-1])):
        # What was dropped is either the array itself or a branch that has since been added to it.
        for branch in (whole, *(_terms(scene) if side == "port" else ())):
            seen = dropped - (whole - branch)
            is_zero = np.abs(seen) < np.abs(seen - branch)
            lost = is_zero & (branch != 0)
            gain = _gain(seen[~is_zero], branch[~is_zero])
            if not lost.any() or not gain > 1.005:
                continue
            rate, count = 1 - 1 / gain, np.count_nonzero(branch)
            is_likely = abs(lost.sum() / count - rate) < 0.2
            if is_likely and _explains(scene, whole - branch + np.where(is_zero, 0, gain * branch), dropped):
                text = f"Dropout is on in the {side}, at a rate of {rate:.2g}. Put the {side} in evaluation mode."
                return Finding("dropout", text)
    return None


def rounded_values(scene: Scene) -> Finding | None:
    array = scene.link.port.array
    if scene.pairing.spacing > SINGLE or not is_float(array) or array.size < _FEWEST:
        return None
    for dtype in HALF_PRECISIONS:
        is_rounded = np.array_equal(rounded(array, dtype), single(array))
        if is_rounded and scene.link.error < 4 * spacing(dtype_of(dtype).numpy):
            return Finding("precision", f"Lower precision: the port rounds this result to {dtype}. Keep it in float32.")
    return None


def extra_activation(scene: Scene) -> Finding | None:
    if not (pair := _sampled(scene)):
        return None
    found, expected = pair
    with np.errstate(all="ignore"):
        results = {name: function(expected) for name, function in FUNCTIONS.items() if name != IDENTITY}
    name = min(results, key=lambda name: relative_error(results[name], found))
    if not _explains(scene, results[name], found):
        return None
    text = f"Extra activation: the port applies {name} where the reference applies none. Remove it."
    return Finding("activation", text, is_decisive=False)


def factor(scene: Scene) -> Finding | None:
    if not (pair := _sampled(scene)):
        return None
    found, expected = pair
    gain = _gain(found, expected)
    if not gain or not _explains(scene, gain * expected, found):
        return None
    text = f"Wrong scale: the port's values are the reference's times {gain:.4g} (1/{1 / gain:.4g}). Look for a missing or extra factor."
    return Finding("scale", text, fault="weights" if scene.has_stray_weights else "code", is_decisive=False)


def missing_term(scene: Scene) -> Finding | None:
    if not (pair := _sampled(scene)):
        return None
    found, expected = pair
    if any(_explains(scene, expected - term, found) for term in _terms(scene)):
        text = "A term of a sum is missing, such as a residual connection. Add what the reference adds here."
        return Finding("missing_term", text, is_decisive=False)
    strays, missing = scene.misplaced
    for weight in missing if not strays and scene.found is not None else ():
        bias = single(scene.pairing.reference.read(weight)).ravel()
        for axis in (axis for axis, size in enumerate(scene.expected.shape) if size == bias.size):
            term = np.broadcast_to(bias.reshape(-1, *[1] * (scene.expected.ndim - axis - 1)), scene.expected.shape)
            if _explains(scene, expected - _sample(term), found):
                text = (
                    f"A bias is missing: the port has nothing that holds the reference's {weight}. Add it, and load it."
                )
                return Finding("missing_bias", text, fault="weights", is_decisive=False)
    return None


def order(scene: Scene) -> Finding | None:
    link = scene.link
    is_exact = link.unordered_error <= min(scene.noise.tolerance(link), link.error / 1000)
    if link.port.array.size < _FEWEST or not is_float(link.port.array) or not is_exact:
        return None
    text = (
        "The values are right but in another order. Look for a reshape or flatten that needs its axes permuted first."
    )
    return Finding("order", text, is_decisive=False)


def _sampled(scene: Scene) -> tuple[np.ndarray, np.ndarray] | None:
    if scene.found is None or scene.found.size < _FEWEST or scene.link.error == np.inf:
        return None
    return _sample(scene.found), _sample(scene.expected)


def _sample(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.flat[sample_positions(array.size, _SAMPLE_SIZE)], np.float64)


def _terms(scene: Scene) -> Iterator[np.ndarray]:
    """The latest arrays that the reference may have added into its result."""
    shape = scene.expected.shape
    for source in scene.reference.sources[:_RECENT]:
        fits = source.ndim <= len(shape) and all(
            a in (1, b) for a, b in zip(source.shape[::-1], shape[::-1], strict=False)
        )
        if fits and is_float(source):
            yield _sample(np.broadcast_to(source, shape))


def _gain(values: np.ndarray, of: np.ndarray) -> float:
    return float(values @ of / (of @ of)) if of.any() else 0.0


def _explains(scene: Scene, predicted: np.ndarray, recorded: np.ndarray) -> bool:
    """Whether a prediction leaves only the noise that came in, and a small part of the difference."""
    unchanged = min(scene.link.error, 1.0)
    limit = min(max(scene.precision.rounding, 3 * scene.noise.level), unchanged / 6)
    return unchanged > scene.precision.visible and relative_error(predicted, recorded) <= limit
