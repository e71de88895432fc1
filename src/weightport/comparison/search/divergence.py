"""Walks the port's run in order, to the first array that rounding does not explain and no later step undoes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weightport.comparison.arrays.numerics import SINGLE, is_float, is_mask
from weightport.comparison.causes import (
    CAUSES,
    OF_HELD_VALUES,
    OF_STEPS,
    OF_WEIGHTS,
    SUBTLE,
    UNDER_ROUNDING,
    Finding,
    Tests,
    diagnose,
)
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.pairing.calls import Pairing
from weightport.comparison.pairing.links import Link
from weightport.comparison.pairing.runs import Use
from weightport.comparison.search import inputs_outputs
from weightport.comparison.search.backtracking import Blame, trace_back
from weightport.comparison.search.checks import Checks
from weightport.tracing import Call

# No two different quantities come this close by chance.
_SAME_QUANTITY = 0.003
# A residual stream dilutes an error, but not this many times: one that shrinks so much was never real.
_BEYOND_DILUTION = 1000
# A step that raises the error of its inputs this many times is replayed, even within the tolerance.
_WORTH_A_LOOK = 1.2
# In half precision, one that raises it this many times is tested for every cause.
_SUSPICIOUS = 2
_LOOKAHEAD, _NEXT_STEPS = 32, 3


@dataclass(frozen=True)
class Verdict:
    module: Call | None
    link: Link
    """The first wrong array."""
    evidence: Evidence
    finding: Finding | None


class Search:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing, self.port = pairing, pairing.port
        self.checks = Checks(pairing)
        self.noise = self.checks.noise
        self._known_forms: dict[Hashable, list[Any]] = {}
        self._has_right_layer = False
        verdict = self._walk()
        self.matching_outputs, self.differing_outputs = inputs_outputs.compare_outputs(
            pairing.reference, self.port, self.noise
        )
        if not verdict and self.differing_outputs:
            verdict = self._locate_fault(self.differing_outputs[0])
        self.verdict = self._blame_inputs(verdict) or verdict

    def _walk(self) -> Verdict | None:
        for value in self.port.values:
            for link in self.pairing.links(value):
                self.checks.tolerances[link] = self.checks.tolerance(link)
                if verdict := self._judge(link):
                    return verdict
        return None

    def _judge(self, link: Link) -> Verdict | None:
        """Give a verdict if the array is wrong for good. Otherwise note it as noise, or as unexplained."""
        if not self.checks.holds(link) and self.checks.is_another_quantity(link):
            self.checks.unexplained.add(link)
            return None
        evidence, must_match = self._evidence(link), self.pairing.must_match(link.port)
        has_wrong_source = any(self.checks.suspects(link.port))
        finding = None if has_wrong_source else self._explain(evidence)
        is_large, is_proven = not self.checks.holds(link), bool(finding and finding.is_decisive)
        if is_proven or (is_large and (must_match or link.error < _SAME_QUANTITY)):
            if not self._is_undone_later(evidence, is_proven):
                return self._locate_fault(link)
        elif not is_large and is_float(link.port.array) and (must_match or self._feeds_a_layer(link.port)):
            self._has_right_layer |= must_match
            if not has_wrong_source:  # Or else a fault, once diluted, would raise the tolerance for what follows.
                self.noise.admit(link)
        if is_large:
            self.checks.unexplained.add(link)
        return None

    def _explain(self, evidence: Evidence) -> Finding | None:
        """The cause of the step's error, if any. A large error that proves to be rounding is allowed for."""
        link, is_large = evidence.link, not self.checks.holds(evidence.link)
        is_rounding = is_large and evidence.only_passes_noise_on()
        if not is_rounding and (diagnosis := diagnose([evidence], self._causes_to_test(evidence, is_large))):
            return diagnosis[1]
        if is_rounding or (is_large and evidence.is_lost_to_cancellation()):
            self.checks.tolerances[link] = link.error
        return None

    def _causes_to_test(self, evidence: Evidence, is_large: bool) -> Tests:
        """All of them for a large error. Within the tolerance, those that can hide there."""
        if is_large or not evidence.module:
            return CAUSES if is_large else ()
        visible, is_half = self.noise.precision.visible, self.pairing.spacing > SINGLE
        inherited = max((link.error for link in evidence.source_links if self.checks.holds(link)), default=0)
        if is_half and (evidence.misplaced or evidence.link.error > _SUSPICIOUS * max(inherited, visible)):
            return CAUSES
        has_grown = evidence.link.error > max(_WORTH_A_LOOK * inherited, visible)
        if is_half:
            return OF_STEPS if has_grown or evidence.declared_epsilons else UNDER_ROUNDING
        return SUBTLE if has_grown else ()

    def _feeds_a_layer(self, value: Use) -> bool:
        return any(not use.is_output and use.call in self.port.layers for use in self.port.uses(value))

    def _is_undone_later(self, evidence: Evidence, is_proven: bool) -> bool:
        """Whether results that depend on the array are right, as when a port folds a scale into another layer."""
        link, layers_passed = evidence.link, 0
        for results in self.checks.dependents(link.port):
            is_next = layers_passed == 0
            layers_passed += not self.port.is_function(results[0].port.call)
            telling = [result for result in results if _shows_small_changes(result.port.array)]
            if not telling or not all(map(self.checks.holds, results)):
                continue
            error = max(result.error for result in telling)
            if _BEYOND_DILUTION * max(error, SINGLE / 4) <= min(link.error, 1):
                return True
            is_quiet = error <= max(2 * self.noise.level, self.noise.precision.visible)
            if is_proven or not is_quiet:
                continue
            if _is_mostly_right(evidence) or (is_next and _could_be_intended(evidence)):
                return True
        return False

    def _locate_fault(self, link: Link) -> Verdict:
        blame = trace_back(self.checks, link)
        candidates = [self._evidence(step) for step in blame.trail]
        evidence, finding = diagnose(candidates) or (candidates[0], None)
        if not (finding and finding.is_decisive) and (later := self._later_cause(candidates[0])):
            evidence, finding = later
            blame = Blame(evidence.module, [evidence.link])
        if not finding:
            blamed = [replace(evidence, blamed=blame.module)]
            finding = (diagnose(blamed, OF_HELD_VALUES) or (evidence, None))[1]
        first, module = blame.trail[0], blame.module
        if finding and finding.carrier:
            # The array was wrong when it came, so its maker is to blame, and perhaps for a weight of its own.
            carried = self._evidence(Link(self.port.origin(finding.carrier), evidence.link.reference, None))
            module, finding = carried.module, (diagnose([carried], OF_WEIGHTS) or (carried, finding))[1]
        elif finding and (finding.fault == "weights" or diagnose([evidence], OF_STEPS)):
            first, module = evidence.link, evidence.module
        return Verdict(finding.module if finding and finding.module else module, first, self._evidence(first), finding)

    def _later_cause(self, evidence: Evidence) -> tuple[Evidence, Finding] | None:
        """A cause soon after, confirmed on the reference's arrays. Then this difference was harmless, or part of it."""
        time = evidence.link.port.time
        following = (use for use in self.port.timeline[time + 1 : time + _LOOKAHEAD] if self.port.origin(use) is use)
        links = (link for use in following if not self.pairing.must_match(use) for link in self.pairing.links(use))
        candidates = [self._evidence(link) for link in links if not self.checks.holds(link)]
        if not (found := diagnose(candidates[:_NEXT_STEPS], OF_STEPS)):
            return None
        if carrier := found[1].carrier:
            return found if self.port.author(self.port.origin(carrier)) is evidence.module else None
        # Scaled query weights do change the attention's scale, but they are the nearer cause.
        is_result = found[1].kind == "attention_scale" and evidence.misplaced
        return found if self.pairing.must_match(evidence.link.port) and not is_result else None

    def _blame_inputs(self, verdict: Verdict | None) -> Verdict | None:
        for link in inputs_outputs.differing_inputs(self.pairing.reference, self.port):
            if inputs_outputs.is_slightly_changed(link) or (verdict and self._may_stem_from(verdict, link.port)):
                text = (
                    f"Different inputs: the port's {_shown(link.port)} is not the reference's "
                    f"{_shown(link.reference)}. Give both runs the same values."
                )
                return Verdict(None, link, self._evidence(link), Finding("input", text, fault="input"))
        return None

    def _may_stem_from(self, verdict: Verdict, given: Use) -> bool:
        in_hand = (verdict.link.port, *verdict.evidence.port_sources)
        is_in_hand = any(self.port.family(use) == self.port.family(given) for use in in_hand)
        return is_in_hand or not self._has_right_layer or is_mask(given.array)

    def _evidence(self, link: Link) -> Evidence:
        return Evidence(self.pairing, link, self.noise, self._known_forms)


def _shows_small_changes(result: np.ndarray) -> bool:
    """Token ids, decisions and a single mean stay the same under a real fault, so they can't excuse one."""
    return is_float(result) and result.size > 1 and not is_mask(result)


def _is_mostly_right(evidence: Evidence) -> bool:
    """Whether most rows agree, as when the runs differ only in what they compute for padding."""
    if not (overlaid := evidence.link.overlaid()) or not overlaid[0].ndim:
        return False
    ours, theirs = overlaid
    limits = evidence.noise.tolerance(evidence.link) * np.linalg.norm(theirs, axis=-1)
    return bool(np.mean(np.linalg.norm(ours - theirs, axis=-1) <= limits / 2) >= 0.5)


def _could_be_intended(evidence: Evidence) -> bool:
    """Whether a difference is of a sort that right ports have, which matters where noise could hide a real fault."""
    link, tolerance = evidence.link, evidence.noise.tolerance(evidence.link)
    has_right_input = all(source.error <= tolerance for source in evidence.source_links)
    is_own_doing = has_right_input and evidence.pairing.must_match(link.port)
    return is_own_doing or not link.alignment or link.is_reordered(tolerance)


def _shown(use: Use) -> str:
    return f"input {use.name!r} {list(use.array.shape)}"
