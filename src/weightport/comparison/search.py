"""Walks the port's run in order, to the first array that rounding does not explain and nothing later makes good."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from weightport.comparison import ends
from weightport.comparison.blame import Blame, trace_back
from weightport.comparison.causes import CAUSES, OF_STEPS, OF_WEIGHTS, SUBTLE, Finding, Table, diagnose
from weightport.comparison.ledger import Ledger
from weightport.comparison.links import Link
from weightport.comparison.numerics import SINGLE, is_float, is_mask
from weightport.comparison.pairing import Pairing
from weightport.comparison.replay.attention import Attention
from weightport.comparison.runs import Use
from weightport.comparison.scene import Scene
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
    scene: Scene
    finding: Finding | None


class Search:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing, self.port = pairing, pairing.port
        self.ledger = Ledger(pairing)
        self.noise = self.ledger.noise
        self._attentions: dict[Hashable, Attention | None] = {}
        self._has_right_layer = False
        verdict = self._walk()
        self.matching_outputs, self.differing_outputs = ends.compare_outputs(pairing.reference, self.port, self.noise)
        if not verdict and self.differing_outputs:
            verdict = self._convict(self.differing_outputs[0])
        self.verdict = self._blame_inputs(verdict) or verdict

    def _walk(self) -> Verdict | None:
        for value in self.port.values:
            for link in self.pairing.links(value):
                self.ledger.tolerances[link] = self.ledger.tolerance(link)
                if verdict := self._judge(link):
                    return verdict
        return None

    def _judge(self, link: Link) -> Verdict | None:
        is_firm, is_loud = self.pairing.is_firm(link.port), not self.ledger.holds(link)
        scene, finding = self._scene(link), None
        causes = () if any(self.ledger.suspects(link.port)) else self._causes_to_test(scene, is_loud)
        if causes and is_loud and scene.only_passes_noise_on():
            self.ledger.tolerances[link], is_loud = link.error, False
        elif diagnosis := diagnose([scene], causes):
            finding = diagnosis[1]
        is_proven = bool(finding and finding.is_decisive)
        if is_proven or (is_loud and (is_firm or link.error < _SAME_QUANTITY)):
            if not self._is_made_good(scene, is_proven):
                return self._convict(link)
        elif not is_loud and is_float(link.port.array) and (is_firm or self._feeds_a_layer(link.port)):
            self.noise.admit(link)
            self._has_right_layer |= is_firm
        if is_loud:
            self.ledger.unexplained.add(link)
        return None

    def _causes_to_test(self, scene: Scene, is_loud: bool) -> Table:
        """All of them for a large error. Within the tolerance, those that can hide there."""
        if is_loud or not scene.module:
            return CAUSES if is_loud else ()
        visible, is_half = self.noise.precision.visible, self.pairing.spacing > SINGLE
        inherited = max((link.error for link in scene.source_links if self.ledger.holds(link)), default=0)
        if is_half and (scene.misplaced or scene.link.error > _SUSPICIOUS * max(inherited, visible)):
            return CAUSES
        has_grown = scene.link.error > max(_WORTH_A_LOOK * inherited, visible)
        if is_half:
            return OF_STEPS if has_grown or scene.declared_epsilons else ()
        return SUBTLE if has_grown else ()

    def _feeds_a_layer(self, value: Use) -> bool:
        return any(not use.is_output and use.call in self.port.layers for use in self.port.uses(value))

    def _is_made_good(self, scene: Scene, is_proven: bool) -> bool:
        """Whether results that depend on the array are right, as when a port folds a scale into another layer."""
        link = scene.link
        for rank, results in enumerate(self.ledger.dependents(link.port)):
            if not all(map(self.ledger.holds, results)):
                continue
            error = max(result.error for result in results)
            if _BEYOND_DILUTION * error <= min(link.error, 1):
                return True
            is_quiet = error <= max(2 * self.noise.level, self.noise.precision.visible)
            if is_quiet and not is_proven and (_is_mostly_right(scene) or (rank == 0 and _could_be_intended(scene))):
                return True
        return False

    def _convict(self, link: Link) -> Verdict:
        blame = trace_back(self.pairing, link, self.ledger.suspects)
        scenes = [self._scene(step) for step in blame.trail]
        scene, finding = diagnose(scenes) or (scenes[0], None)
        if not (finding and finding.is_decisive) and (later := self._later_cause(scenes[0])):
            scene, finding = later
            blame = Blame(scene.module, [scene.link])
        first, module = blame.trail[0], blame.module
        if finding and finding.carrier:
            # The array was wrong when it came, so its maker is to blame, and perhaps for a weight of its own.
            carried = self._scene(Link(self.port.origin(finding.carrier), scene.link.reference, None))
            module, finding = carried.module, (diagnose([carried], OF_WEIGHTS) or (carried, finding))[1]
        elif finding and (finding.fault == "weights" or diagnose([scene], OF_STEPS)):
            first, module = scene.link, scene.module
        return Verdict(finding.module if finding and finding.module else module, first, self._scene(first), finding)

    def _later_cause(self, scene: Scene) -> tuple[Scene, Finding] | None:
        """A cause soon after, confirmed on the reference's arrays. Then this difference was harmless, or part of it."""
        time = scene.link.port.time
        following = (use for use in self.port.timeline[time + 1 : time + _LOOKAHEAD] if self.port.origin(use) is use)
        links = (link for use in following if not self.pairing.is_firm(use) for link in self.pairing.links(use))
        scenes = [self._scene(link) for link in links if not self.ledger.holds(link)]
        if not (found := diagnose(scenes[:_NEXT_STEPS], OF_STEPS)):
            return None
        if carrier := found[1].carrier:
            return found if self.port.author(self.port.origin(carrier)) is scene.module else None
        # Scaled query weights do change the attention's scale, but they are the nearer cause.
        is_result = found[1].kind == "attention_scale" and scene.misplaced
        return found if self.pairing.is_firm(scene.link.port) and not is_result else None

    def _blame_inputs(self, verdict: Verdict | None) -> Verdict | None:
        for link in ends.differing_inputs(self.pairing.reference, self.port):
            if ends.is_slightly_changed(link) or (verdict and self._may_stem_from(verdict, link.port)):
                text = (
                    f"Different inputs: the port's {_shown(link.port)} is not the reference's "
                    f"{_shown(link.reference)}. Give both runs the same values."
                )
                return Verdict(None, link, self._scene(link), Finding("input", text, fault="input"))
        return None

    def _may_stem_from(self, verdict: Verdict, given: Use) -> bool:
        in_hand = (verdict.link.port, *verdict.scene.port_sources)
        is_in_hand = any(self.port.family(use) == self.port.family(given) for use in in_hand)
        return is_in_hand or not self._has_right_layer or is_mask(given.array)

    def _scene(self, link: Link) -> Scene:
        return Scene(self.pairing, link, self.noise, self._attentions)


def _is_mostly_right(scene: Scene) -> bool:
    """Whether most rows agree, as when the runs differ only in what they compute for padding."""
    if not (overlaid := scene.link.overlaid()) or not overlaid[0].ndim:
        return False
    ours, theirs = overlaid
    limits = scene.noise.tolerance(scene.link) * np.linalg.norm(theirs, axis=-1)
    return bool(np.mean(np.linalg.norm(ours - theirs, axis=-1) <= limits / 2) >= 0.5)


def _could_be_intended(scene: Scene) -> bool:
    """Whether a difference is of a sort that right ports have, which matters where noise could hide a real fault."""
    link, tolerance = scene.link, scene.noise.tolerance(scene.link)
    has_right_input = all(source.error <= tolerance for source in scene.source_links)
    is_own_doing = has_right_input and scene.pairing.is_firm(link.port)
    return is_own_doing or not link.alignment or link.is_reordered(tolerance)


def _shown(use: Use) -> str:
    return f"input {use.name!r} {list(use.array.shape)}"
