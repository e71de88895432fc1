"""Why a step diverges. A cause is a function of a `Evidence` that gives a `Finding` only if the numbers confirm it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from weightport.comparison.causes import activations, attention, layers, norms, precision, values, weights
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
    "Table",
    "diagnose",
]

Test = Callable[[Evidence], Finding | None]

Table = tuple[tuple[Test, ...], ...]

UNDER_ROUNDING: Table = ((activations.gelu_under_rounding,),)
SUBTLE: Table = (
    (norms.epsilon, norms.gain_offset, norms.swapped_vectors, norms.statistics),
    (activations.variant, activations.swapped_gate, activations.missing_addend),
    *UNDER_ROUNDING,
)
OF_STEPS: Table = (
    *SUBTLE,
    (
        attention.scale,
        attention.soft_cap,
        attention.mask,
        attention.rope_pairing,
        attention.rope_base,
        attention.rope_extent,
        attention.swapped_projections,
        attention.heads,
    ),
)
OF_WEIGHTS: Table = (
    (precision.rounded_weight,),
    (weights.swapped,),
    (layers.matrix_layout, layers.kernel_layout, layers.hidden_transpose),
    (weights.never_loaded,),
    (weights.reshaped_for_transposed,),
)
OF_HELD_VALUES: Table = ((weights.swapped,), (weights.never_loaded,), (weights.altered,))
# From the most specific evidence to the least. Causes in one row compete: the best fit wins, and a tie names none.
CAUSES: Table = (
    *OF_STEPS,
    *OF_WEIGHTS,
    (layers.geometry,),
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


def diagnose(candidates: Sequence[Evidence], causes: Table = CAUSES) -> tuple[Evidence, Finding] | None:
    """The best confirmed cause, and the evidence that confirms it."""
    for rivals in causes:
        for evidence in candidates:
            findings = sorted(filter(None, (test(evidence) for test in rivals)), key=lambda finding: finding.residual)
            if findings:
                best = findings[0]
                is_tied = any(other.kind != best.kind and other.residual < 1.3 * best.residual for other in findings)
                return None if is_tied else (evidence, best)
    return None
