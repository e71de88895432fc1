"""Faults that show in how the port's values relate to the reference's, whatever step made them."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product, zip_longest

import numpy as np

from weightport.comparison.arrays.layouts import sample_positions
from weightport.comparison.arrays.numerics import is_float, relative_error, single
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.pairing.runs import Use
from weightport.comparison.replay.activations import FUNCTIONS, IDENTITY
from weightport.tracing import Weight

MISSING_TERM = "A term of a sum is missing, such as a residual connection. Add what the reference adds here."

_SAMPLE_SIZE = 4096
_RECENT = 6
_TERMS = 12
_FEWEST = 8  # With fewer values than this, a relation may hold by chance.


def dropout(evidence: Evidence) -> Finding | None:
    if not (pair := _sampled(evidence)):
        return None
    for side, (dropped, whole) in (("port", pair), ("reference", pair[::-1])):
        # What was dropped is either the array itself or a branch that has since been added to it.
        for branch in (whole, *([_spread(evidence, term) for term in _terms(evidence)] if side == "port" else ())):
            seen = dropped - (whole - branch)
            is_zero = np.abs(seen) < np.abs(seen - branch)
            lost = is_zero & (branch != 0)
            gain = _gain(seen[~is_zero], branch[~is_zero])
            if not lost.any() or not gain > 1.005:
                continue
            rate, count = 1 - 1 / gain, np.count_nonzero(branch)
            is_likely = abs(lost.sum() / count - rate) < 0.2
            if is_likely and evidence.reproduces(whole - branch + np.where(is_zero, 0, gain * branch), dropped):
                text = f"Dropout is on in the {side}, at a rate of {rate:.2g}. Put the {side} in evaluation mode."
                return Finding("dropout", text, carrier=_thinned(evidence, rate) if side == "port" else None)
    return None


def other_layers_result(evidence: Evidence) -> Finding | None:
    """The array is just what another layer of the reference gives, as when keys and values are exchanged."""
    pairing, link = evidence.pairing, evidence.link
    maker, due = pairing.port.relatives(link.port)[0], evidence.origin.call
    if not (maker.call and due and link.is_whole and pairing.must_match(maker) and evidence.is_right(maker)):
        return None
    if due not in pairing.reference.layers or not pairing.claims(evidence.origin):
        return None  # The port does not compute that layer at all.
    for other in pairing.counterparts[maker.call]:
        if other.path != due.path and other.parent == due.parent and other.kind == due.kind:
            text = (
                f"Swapped layers: {maker.call.path} computes the reference's {other.path}, but its result is used as "
                f"that of {due.path}. Check which weights it is given, and where its result goes."
            )
            return Finding("swapped", text, fault="weights", module=maker.call, is_decisive=False)
    return None


def extra_activation(evidence: Evidence) -> Finding | None:
    if not (pair := _sampled(evidence)):
        return None
    found, expected = pair
    with np.errstate(all="ignore"):
        results = {name: function(expected) for name, function in FUNCTIONS.items() if name != IDENTITY}
    name = min(results, key=lambda name: relative_error(results[name], found))
    if not evidence.reproduces(results[name], found):
        return None
    text = f"Extra activation: the port applies {name} where the reference applies none. Remove it."
    return Finding("activation", text, is_decisive=False)


def factor(evidence: Evidence) -> Finding | None:
    if not (pair := _sampled(evidence)):
        return None
    found, expected = pair
    gain = _gain(found, expected)
    if not gain or not evidence.reproduces(gain * expected, found):
        return None
    text = (
        f"Wrong scale: the port's values are the reference's times {gain:.4g} (1/{1 / gain:.4g}). "
        "Look for a missing or extra factor."
    )
    return Finding("scale", text, fault="weights" if evidence.misplaced else "code", is_decisive=False)


def missing_term(evidence: Evidence) -> Finding | None:
    if not (pair := _sampled(evidence)):
        return None
    found, expected = pair
    absent = [term for term in _terms(evidence) if evidence.reproduces(expected - _spread(evidence, term), found)]
    if absent and not _is_computed_later(evidence, absent[0]):
        return Finding("missing_term", MISSING_TERM, is_decisive=False)
    strays, missing = evidence.misplaced.strays, evidence.misplaced.missing
    for weight in missing if not strays and evidence.found is not None else ():
        bias = single(evidence.pairing.reference.read(weight)).ravel()
        for axis in (axis for axis, size in enumerate(evidence.expected.shape) if size == bias.size):
            term = np.broadcast_to(
                bias.reshape(-1, *[1] * (evidence.expected.ndim - axis - 1)), evidence.expected.shape
            )
            if evidence.reproduces(expected - _sample(term), found):
                text = (
                    f"A bias is missing: the port has nothing that holds the reference's {weight}. Add it, and load it."
                )
                return Finding("missing_bias", text, fault="weights", is_decisive=False)
    return None


def order(evidence: Evidence) -> Finding | None:
    link = evidence.link
    if (
        link.port.array.size < _FEWEST
        or not is_float(link.port.array)
        or not link.is_reordered(evidence.noise.tolerance(link))
    ):
        return None
    text = (
        "The values are right but in another order. Look for a reshape or flatten that needs its axes permuted first."
    )
    return Finding("order", text, is_decisive=False)


def shifted(evidence: Evidence) -> Finding | None:
    if not (pair := _sampled(evidence)):
        return None
    found, shape = pair[0], evidence.expected.shape
    index = np.unravel_index(sample_positions(evidence.expected.size, _SAMPLE_SIZE), shape)
    for axis, step in product(range(len(shape)), (1, -1, 2, -2)):
        moved = index[axis] + step
        inside = (moved >= 0) & (moved < shape[axis])
        source = (*index[:axis], moved.clip(0, shape[axis] - 1), *index[axis + 1 :])
        # What moved may since have been added to something that did not.
        for term in (np.zeros(()), *(single(term.array) for term in _terms(evidence))) if inside.mean() >= 0.6 else ():
            still = np.broadcast_to(term, shape)
            predicted = evidence.expected[source] - still[source] + still[index]
            if evidence.reproduces(predicted[inside], found[inside]):
                is_padded = any(len(evidence.pairing.port.shape(weight)) > 2 for weight in _nearby_weights(evidence))
                problem = f"the port's values are the reference's shifted by {-step} along axis {axis}"
                if is_padded:
                    return Finding(
                        "padding", f"Wrong padding: {problem}. Pad or trim the other side.", is_decisive=False
                    )
                return Finding("shift", f"Off by one: {problem}. Check the offsets and slices here.", is_decisive=False)
    return None


def _nearby_weights(evidence: Evidence) -> list[Weight]:
    calls = {source.call for source in evidence.port_sources[:_RECENT] if source.is_output}
    return [weight for call in calls for weight in evidence.pairing.port.weights(call)]


def _thinned(evidence: Evidence, rate: float) -> Use | None:
    """The result of a child in which about that share of the values is zero."""
    for source in evidence.port_sources[:_RECENT]:
        is_fresh = (
            source.is_output and source.array.size == evidence.link.port.array.size and not evidence.is_right(source)
        )
        if is_fresh and np.mean(source.array == 0) > rate / 2:
            return source
    return None


def _is_computed_later(evidence: Evidence, term: Use) -> bool:
    """Whether the port runs the layers behind a term only afterwards, so that its steps are in another order."""
    pairing = evidence.pairing
    makers = set(pairing.reference.subtree(term.call)) if term.call and term.is_output else set()
    later = (
        layer
        for layer in pairing.port.layers
        if any(use.time > evidence.link.port.time for use in pairing.port.inputs(layer))
    )
    return any(makers.intersection(pairing.counterparts[layer]) for layer in later)


def _sampled(evidence: Evidence) -> tuple[np.ndarray, np.ndarray] | None:
    if evidence.found is None or evidence.found.size < _FEWEST or evidence.link.error == np.inf:
        return None
    return _sample(evidence.found), _sample(evidence.expected)


def _sample(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.flat[sample_positions(array.size, _SAMPLE_SIZE)], np.float64)


def _terms(evidence: Evidence) -> Iterator[Use]:
    """The latest arrays that the reference may have added into its result."""
    for source in evidence.pairing.reference.sources(evidence.origin)[:_TERMS]:
        sizes = zip_longest(source.array.shape[::-1], evidence.expected.shape[::-1])
        if is_float(source.array) and all(size in (None, 1, wanted) and wanted for size, wanted in sizes):
            yield source


def _spread(evidence: Evidence, term: Use) -> np.ndarray:
    return _sample(np.broadcast_to(term.array, evidence.expected.shape))


def _gain(values: np.ndarray, of: np.ndarray) -> float:
    return float(values @ of / (of @ of)) if of.any() else 0.0
