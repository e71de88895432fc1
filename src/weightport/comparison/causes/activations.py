"""Faults in activations and gates."""

from __future__ import annotations

from dataclasses import replace

from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.replay.activations import FUNCTIONS


def variant(evidence: Evidence) -> Finding | None:
    if not (base := evidence.activation):
        return None
    if not (confirmed := evidence.confirm(base, (replace(base, function=name) for name in FUNCTIONS))):
        return None
    text = f"Wrong activation: the port applies {confirmed[0].function}; the reference applies {base.function}."
    return Finding("activation", f"{text} Use the reference's.", confirmed[1])


def swapped_gate(evidence: Evidence) -> Finding | None:
    if not (base := evidence.activation) or not base.multiplier:
        return None
    if not (confirmed := evidence.confirm(base, [replace(base, argument=base.multiplier, multiplier=base.argument)])):
        return None
    text = "The gate and the up projection are swapped. Exchange their weights, or the halves of the fused weight."
    return Finding("swapped", text, confirmed[1], "weights")
