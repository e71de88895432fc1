"""Faults in normalization layers."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

from weightport.comparison.arrays.numerics import SINGLE, relative_error
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.pairing.noise import Precision
from weightport.comparison.replay.norms import EPSILONS, Norm, details, kinds, preferred
from weightport.comparison.replay.steps import Step

_ROLES = ("gain", "bias", "mean", "variance")
_EPSILON = "Wrong epsilon: the port uses {} and the reference {}. Give this norm the reference's epsilon."


def epsilon(evidence: Evidence) -> Finding | None:
    if not (norm := evidence.norm):
        return None
    if not evidence.departs_from(norm):
        return _epsilon_under_rounding(evidence, norm)
    declared = [number for number in evidence.port_numbers if 0 < number < 0.1]
    variants = [replace(norm, epsilon=value) for value in (*declared, *EPSILONS)]
    if not (confirmed := evidence.confirm(norm, variants)):
        return None
    ours = _stated(evidence.port, preferred(evidence.port, variants, 0), declared)
    theirs = _stated(evidence.reference, norm, evidence.reference_numbers)
    return Finding("epsilon", _EPSILON.format(ours, theirs), confirmed[1])


def _epsilon_under_rounding(evidence: Evidence, norm: Norm) -> Finding | None:
    """Half precision can hide an epsilon. Stated ones count if each fits its run and float32 would show the change."""
    if not evidence.declared_epsilons or evidence.pairing.spacing <= SINGLE:
        return None
    ours, theirs = (replace(norm, epsilon=value) for value in evidence.declared_epsilons)
    for step, own, other in ((evidence.port, ours, theirs), (evidence.reference, theirs, ours)):
        if step.residual(own) > min(evidence.precision.rounding, 1.2 * step.residual(other) + SINGLE):
            return None
    rows = evidence.reference.rows(norm.table)
    if (
        relative_error(*(form.predict(evidence.reference, rows) for form in (ours, theirs)))
        < Precision.of(SINGLE).visible
    ):
        return None
    return Finding("epsilon", _EPSILON.format(f"{ours.epsilon:g}", f"{theirs.epsilon:g}"), evidence.port.residual(ours))


def gain_offset(evidence: Evidence) -> Finding | None:
    if not (norm := evidence.norm) or not norm.gain:
        return None
    if not (confirmed := evidence.confirm(norm, [replace(norm, gain_offset=norm.gain_offset + by) for by in (1, -1)])):
        return None
    size, fix = ("large", "Subtract 1 from") if confirmed[0].gain_offset > norm.gain_offset else ("small", "Add 1 to")
    text = (
        f"The gain is offset by 1, too {size}: one side multiplies by g and the other by 1 + g. "
        f"{fix} the weight as you load it, or change the formula."
    )
    return Finding("gain_offset", text, confirmed[1], "weights" if evidence.misplaced else "code")


def swapped_vectors(evidence: Evidence) -> Finding | None:
    if not (norm := evidence.norm):
        return None
    held = {role: getattr(norm, role) for role in _ROLES if getattr(norm, role)}
    swaps = {replace(norm, **{a: held[b], b: held[a]}): (a, b) for a, b in combinations(held, 2)}
    if not (confirmed := evidence.confirm(norm, swaps)):
        return None
    first, second = swaps[confirmed[0]]
    if (first, second) == ("mean", "variance"):
        text = "The BatchNorm statistics are swapped: the running mean holds the variance. Load each into the other."
        return Finding("swapped_statistics", text, confirmed[1], "weights")
    text = f"The {first} and the {second} are swapped. Load each into the other."
    return Finding("swapped", text, confirmed[1], "weights")


def statistics(evidence: Evidence) -> Finding | None:
    if not (norm := evidence.norm):
        return None
    others = [kind for kind in kinds(norm) if kind != norm]
    if not (confirmed := evidence.confirm(norm, [*others, *details(norm)])):
        return None
    variant, residual = confirmed
    if {norm.scope, variant.scope} == {"stored", "batch"}:
        side = "port" if variant.scope == "batch" else "reference"
        text = (
            f"BatchNorm is in training mode in the {side}: it uses the statistics of the batch, not the running ones. "
            f"Put the {side} in evaluation mode."
        )
        return Finding("training_mode", text, residual)
    text = f"Another kind of normalization: the port's is {_described(variant)}; the reference's is {_described(norm)}."
    return Finding("normalization", f"{text} Use the reference's formula.", residual)


def _stated(step: Step, norm: Norm, declared: list[float]) -> str:
    """An epsilon, as precisely as the data can show it: one far below the variance leaves no mark."""
    if norm.epsilon in declared:
        return f"{norm.epsilon:g}"
    limit = 1.5 * step.residual(norm)
    plausible = [value for value in EPSILONS if step.residual(replace(norm, epsilon=value)) <= limit]
    if len(plausible) > 1:
        return f"at most {max(plausible):g}" if 0 in plausible else f"about {norm.epsilon:g}"
    return f"{norm.epsilon:g}"


def _described(norm: Norm) -> str:
    names = {
        "channels": "a LayerNorm, which subtracts the mean" if norm.centered else "an RMSNorm, which keeps the mean",
        "groups": f"a GroupNorm of {norm.groups} groups",
    }
    notes = {
        "with the variance divided by n - 1": norm.unbiased,
        "with its constant added after the square root": norm.epsilon_outside_root,
    }
    return ", ".join([names.get(norm.scope, "a BatchNorm"), *(note for note, applies in notes.items() if applies)])
