"""Values that pass through a lower precision than their dtype shows."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from weightport.comparison.arrays.hashes import ValueHash, parts_among
from weightport.comparison.arrays.numerics import HALF_PRECISIONS, SINGLE, is_float, relative_error, rounded, single
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.causes.weights import blame_weight, mismatches
from weightport.core.dtypes import dtype_of
from weightport.tracing import Call

_FEWEST = 8  # Fewer values than this may all be round by chance.


def rounded_weight(evidence: Evidence) -> Finding | None:
    for stray, due in mismatches(evidence):
        ours, theirs = evidence.pairing.port.read(stray), evidence.pairing.reference.read(due)
        for dtype in _lower_precisions(evidence):
            if np.array_equal(rounded(ours, dtype), ours) and _share_values(ours, theirs, dtype):
                text = f"Lower precision: {stray} was rounded to {dtype}. Load it in the reference's dtype."
                return blame_weight(evidence, stray, "precision", text)
    return None


def rounded_result(evidence: Evidence) -> Finding | None:
    array = evidence.link.port.array
    for dtype in _suspected(evidence) if array.size >= _FEWEST else ():
        if np.array_equal(rounded(array, dtype), single(array)):
            text = f"Lower precision: the port rounds this result to {dtype}. Keep it in float32."
            return Finding("precision", text, module=_outermost_in(evidence, dtype))
    return None


def _outermost_in(evidence: Evidence, dtype: str) -> Call | None:
    """The largest module around the step whose calls all give results of that dtype."""
    port, found = evidence.pairing.port, None
    for call in port.lineage(evidence.module):
        if any(use.array.dtype.name != dtype for inner in port.subtree(call) for use in port.outputs(inner)):
            break
        found = call
    return found


def rounded_inside(evidence: Evidence) -> Finding | None:
    for dtype in _suspected(evidence):
        for part, is_rounded in _PARTS.items():
            if is_rounded(evidence, dtype):
                return Finding("precision", f"Lower precision: the port rounds {part} to {dtype}. Keep it in float32.")
    return None


def _input_is_rounded(evidence: Evidence, dtype: str) -> bool:
    sources = [rounded(source, dtype) if is_float(source) else source for source in evidence.port.sources]
    form = evidence.norm or evidence.activation or evidence.attention
    return bool(form and evidence.confirm(form, [form], replace(evidence.port, sources=sources)))


def _factors_are_rounded(evidence: Evidence, dtype: str) -> bool:
    """As on accelerators that multiply float32 matrices in less: TF32 has the digits of float16."""
    linear = evidence.linear
    if not linear or evidence.found is None or evidence.port.observed:
        return False
    x = evidence.port.sources[0].reshape(-1, len(linear.matrix))[:_FEWEST]
    y = evidence.found.reshape(-1, linear.matrix.shape[1])[:_FEWEST]
    layers = (linear, replace(linear, matrix=rounded(linear.matrix, dtype)))
    return any(relative_error(layer.of(rounded(x, dtype)), y) < evidence.link.error / 10 for layer in layers)


def _softmax_is_rounded(evidence: Evidence, dtype: str) -> bool:
    if not (base := evidence.attention):
        return False
    stages = (("logits",), ("weights",), ("logits", "weights"))
    return bool(evidence.confirm(base, (replace(base, rounded_stages=at, rounded_to=dtype) for at in stages)))


def _normalized_is_rounded(evidence: Evidence, dtype: str) -> bool:
    """However the statistics were rounded on the way, the values before the gain are then numbers of that dtype."""
    if (
        not (norm := evidence.norm)
        or not norm.gain
        or evidence.found is None
        or evidence.found.shape != evidence.port.output.shape
    ):
        return False
    gain, bias = (norm.vectors[name][:, None] if name else 0 for name in (norm.gain, norm.bias))
    normalized = ((evidence.found.reshape(norm.shape) - bias) / (gain + norm.gain_offset)).ravel()
    gaps = np.abs(normalized - rounded(normalized, dtype))
    return bool(np.mean(gaps <= 8 * SINGLE * np.abs(normalized)) > 0.7)


_PARTS = {
    "its input": _input_is_rounded,
    "the factors of its matrix product": _factors_are_rounded,
    "its softmax": _softmax_is_rounded,
    "its normalized values": _normalized_is_rounded,
}


def _lower_precisions(evidence: Evidence) -> tuple[str, ...]:
    return tuple(HALF_PRECISIONS) if evidence.pairing.spacing <= SINGLE else ()


def _suspected(evidence: Evidence) -> list[str]:
    """The dtypes whose rounding would give an error of about this size."""
    gaps = {
        dtype: HALF_PRECISIONS[dtype] for dtype in _lower_precisions(evidence) if is_float(evidence.link.port.array)
    }
    return [dtype for dtype, gap in gaps.items() if gap / 100 < evidence.link.error < 8 * gap]


def _share_values(first: np.ndarray, second: np.ndarray, dtype: str) -> bool:
    """Whether the smaller array holds the values of the larger, or of a part of it, once both are rounded."""
    smaller, larger = sorted((first, second), key=np.size)
    numpy = dtype_of(dtype).numpy
    wanted = ValueHash.of(smaller, numpy)
    return wanted == ValueHash.of(larger, numpy) or wanted in parts_among(larger, [wanted], numpy)
