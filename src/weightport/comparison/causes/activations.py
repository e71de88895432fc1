"""Faults in activations and gates."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from weightport.comparison.arrays.numerics import SINGLE, spacing
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.causes.values import MISSING_TERM
from weightport.comparison.pairing.noise import Precision
from weightport.comparison.replay.activations import EXACT_GELU, FUNCTIONS, IDENTITY, TANH_GELU, Activation, Factor
from weightport.comparison.replay.half_gelu import gelu_variant
from weightport.comparison.replay.steps import Step

_WRONG = "Wrong activation: the port applies {}; the reference applies {}. Use the reference's."


def variant(evidence: Evidence) -> Finding | None:
    if not (base := evidence.activation):
        return None
    if not (confirmed := evidence.confirm(base, (replace(base, function=name) for name in FUNCTIONS))):
        return None
    return Finding("activation", _WRONG.format(confirmed[0].function, base.function), confirmed[1])


def gelu_under_rounding(evidence: Evidence) -> Finding | None:
    """Half precision hides which GELU a step applies from any tolerance, but not from an exact replay."""
    if evidence.pairing.spacing <= SINGLE or not (base := evidence.activation) or evidence.hidden_layer:
        return None
    if "GELU" not in base.function:
        return None
    ours = _gelu(evidence.port, base, evidence.link.port.array)
    theirs = _gelu(evidence.reference, base, evidence.origin.array)
    return Finding("activation", _WRONG.format(ours, theirs)) if ours and theirs and ours != theirs else None


def _gelu(step: Step, form: Activation, recorded: np.ndarray) -> str | None:
    if spacing(recorded.dtype) > SINGLE:
        return gelu_variant(step, form, recorded.dtype.name)
    fits = {name: step.residual(replace(form, function=name)) for name in (EXACT_GELU, TANH_GELU)}
    best, other = sorted(fits, key=fits.__getitem__)
    return best if fits[best] <= Precision.of(SINGLE).visible < fits[other] else None


def missing_addend(evidence: Evidence) -> Finding | None:
    """Under an activation. A bare sum is left to `values.missing_term`, since a port may add its terms later."""
    if not (base := evidence.activation) or base.argument.addend is None or base.function == IDENTITY:
        return None
    if not (confirmed := evidence.confirm(base, (replace(base, argument=Factor(at)) for at in base.argument.operands))):
        return None
    return Finding("missing_term", MISSING_TERM, confirmed[1], is_decisive=False)


def swapped_gate(evidence: Evidence) -> Finding | None:
    if not (base := evidence.activation) or not base.multiplier:
        return None
    if not (confirmed := evidence.confirm(base, [replace(base, argument=base.multiplier, multiplier=base.argument)])):
        return None
    text = "The gate and the up projection are swapped. Exchange their weights, or the halves of the fused weight."
    return Finding("swapped", text, confirmed[1], "weights")
