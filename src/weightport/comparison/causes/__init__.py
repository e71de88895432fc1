"""Why a step diverges. A cause is a function of an `Evidence` that gives a `Finding` only if the numbers confirm it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from weightport.comparison.causes import activations, attention, layers, norms, precision, recurrent, values, weights
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Cause, Fault, Finding

__all__ = [
    "CAUSES",
    "OF_HELD_VALUES",
    "OF_STEPS",
    "OF_WEIGHTS",
    "SUBTLE",
    "UNDER_ROUNDING",
    "Cause",
    "Fault",
    "Finding",
    "Tests",
    "diagnose",
]

Test = Callable[[Evidence], Finding | None]
Tests = tuple[tuple[Test, ...], ...]
"""Rows, tried in order. Causes in one row compete: the best fit wins, and a tie names none."""

_OF_ATTENTION = (
    attention.scale,
    attention.soft_cap,
    attention.mask,
    attention.rope_pairing,
    attention.rope_base,
    attention.rope_extent,
    attention.swapped_projections,
    attention.heads,
)
# Those that can hide in a step whose error has grown a little.
SUBTLE: Tests = (
    (norms.epsilon, norms.gain_offset, norms.swapped_vectors, norms.statistics),
    (activations.variant, activations.swapped_gate, activations.missing_addend),
    (activations.gelu_under_rounding,),
)
# Those that can hide, in half precision, in a step whose error has not grown at all.
UNDER_ROUNDING: Tests = ((activations.gelu_under_rounding,), _OF_ATTENTION)
OF_STEPS: Tests = (*SUBTLE, _OF_ATTENTION)
OF_WEIGHTS: Tests = (
    (precision.rounded_weight,),
    (weights.swapped,),
    (layers.matrix_layout, layers.kernel_layout, layers.hidden_transpose),
    (weights.never_loaded,),
    (weights.reshaped_for_transposed,),
)
# Those that need no replay, for a module that is known to be wrong.
OF_HELD_VALUES: Tests = ((weights.swapped,), (weights.never_loaded,), (weights.altered,), (weights.rearranged,))
# From the most specific evidence to the least.
CAUSES: Tests = (
    *OF_STEPS,
    *OF_WEIGHTS,
    (layers.geometry,),
    (recurrent.gate_order,),
    (values.other_layers_result,),
    (values.dropout,),
    (precision.rounded_result,),
    (precision.rounded_inside,),
    (values.missing_term,),
    (values.factor,),
    (weights.altered,),
    (values.extra_activation,),
    (values.shifted,),
    (values.order,),
)


def diagnose(candidates: Sequence[Evidence], causes: Tests = CAUSES) -> tuple[Evidence, Finding] | None:
    """The best confirmed cause, and the evidence that confirms it."""
    for rivals in causes:
        for evidence in candidates:
            findings = sorted(filter(None, (test(evidence) for test in rivals)), key=lambda finding: finding.residual)
            if findings:
                best = findings[0]
                is_tied = any(other.kind != best.kind and other.residual < 1.3 * best.residual for other in findings)
                return None if is_tied else (evidence, best)
    return None
