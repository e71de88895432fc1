"""Faults in activations and gates."""

from __future__ import annotations

from dataclasses import replace

from weightport.comparison.causes.findings import Finding
from weightport.comparison.replay.activations import FUNCTIONS
from weightport.comparison.scene import Scene


def variant(scene: Scene) -> Finding | None:
    if not (base := scene.activation):
        return None
    if not (confirmed := scene.confirm(base, (replace(base, function=name) for name in FUNCTIONS))):
        return None
    text = f"Wrong activation: the port applies {confirmed[0].function}; the reference applies {base.function}."
    return Finding("activation", f"{text} Use the reference's.", confirmed[1])


def swapped_gate(scene: Scene) -> Finding | None:
    if not (base := scene.activation) or not base.multiplier:
        return None
    if not (confirmed := scene.confirm(base, [replace(base, argument=base.multiplier, multiplier=base.argument)])):
        return None
    text = "The gate and the up projection are swapped. Exchange their weights, or the halves of the fused weight."
    return Finding("swapped", text, confirmed[1], "weights")
