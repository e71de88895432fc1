"""Walks the port's run in order, to the first array that rounding does not explain and nothing later makes good."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from weightport.comparison import ends
from weightport.comparison.blame import Blame, trace_back
from weightport.comparison.causes import CAUSES, OF_STEPS, OF_WEIGHTS, SUBTLE, Finding, Table, diagnose
from weightport.comparison.causes.layers import applies_same_matrix
from weightport.comparison.links import Link
from weightport.comparison.noise import Noise, Precision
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
_SUSPICIOUS = 2
_LOOKAHEAD = 16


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
        self.noise = Noise(Precision.of(pairing.spacing))
        self.tolerances: dict[Link, float] = {}
        """What each link was held to, up to the first divergence."""
        self.unexplained: set[Link] = set()
        """Links past their tolerance: wrong arrays, or arrays that the reference does not have."""
        self._attentions: dict[Hashable, Attention | None] = {}
        self._has_right_layer = False
        verdict = self._walk()
        self.matching_outputs, self.differing_outputs = ends.compare_outputs(pairing.reference, self.port, self.noise)
        if not verdict and self.differing_outputs:
            verdict = self._convict(self.differing_outputs[0])
        self.verdict = self._blame_inputs(verdict) or verdict

    def tolerance(self, link: Link) -> float:
        return self.tolerances.get(link) or self.noise.tolerance(link, from_layer=self.pairing.is_firm(link.port))

    def _walk(self) -> Verdict | None:
        for value in self.port.values:
            for link in self.pairing.links(value):
                self.tolerances[link] = self.tolerance(link)
                if verdict := self._judge(link):
                    return verdict
        return None

    def _judge(self, link: Link) -> Verdict | None:
        is_firm, is_loud = self.pairing.is_firm(link.port), link.error > self.tolerance(link)
        scene, finding = self._scene(link), None
        causes = () if any(self._suspects(link.port)) else self._causes_to_test(scene, is_loud)
        if causes and is_loud and (scene.only_passes_noise_on() or applies_same_matrix(scene)):
            self.tolerances[link], is_loud = link.error, False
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
            self.unexplained.add(link)
        return None

    def _causes_to_test(self, scene: Scene, is_loud: bool) -> Table:
        """All of them for a large error. Within the tolerance, those that can hide there."""
        if is_loud or not scene.module:
            return CAUSES if is_loud else ()
        visible, is_half = self.noise.precision.visible, self.pairing.spacing > SINGLE
        inherited = max((link.error for link in scene.source_links if link not in self.unexplained), default=0)
        if is_half and (scene.misplaced or scene.link.error > _SUSPICIOUS * max(inherited, visible)):
            return CAUSES
        has_grown = scene.link.error > max(_WORTH_A_LOOK * inherited, visible)
        if is_half:
            return OF_STEPS if has_grown or scene.declared_epsilons else ()
        return SUBTLE if has_grown else ()

    def _feeds_a_layer(self, value: Use) -> bool:
        """Whether a layer takes the array where its counterpart takes the twin: proof that they are one quantity."""
        return any(not use.is_output and use.call in self.port.layers for use in self.port.uses(value))

    def _is_made_good(self, scene: Scene, is_proven: bool) -> bool:
        """Whether results that depend on the array are right, as when a port folds a scale into another layer."""
        link = scene.link
        for rank, results in enumerate(self._dependents(link.port)):
            if any(result.error > self.tolerance(result) for result in results):
                continue
            error = max(result.error for result in results)
            if _BEYOND_DILUTION * error <= min(link.error, 1):
                return True
            is_quiet = error <= max(2 * self.noise.level, self.noise.precision.visible)
            if is_quiet and not is_proven and (_is_mostly_right(scene) or (rank == 0 and _could_be_intended(scene))):
                return True
        return False

    def _dependents(self, value: Use, *, callers: bool = True) -> Iterator[list[Link]]:
        """The links of the results of each call that takes the array, and then of each call around it."""
        takers = [use.call for use in self.port.uses(value) if use.call and not use.is_output]
        takers = [call for call in takers[:_LOOKAHEAD] if self.port.parent(call) not in takers[:_LOOKAHEAD]]
        around = self.port.lineage(self.port.author(value)) if callers else ()
        for call in dict.fromkeys((*takers, *around, *([None] if callers else []))):
            results = [use for use in self.port.outputs(call) if self.port.origin(use).time >= value.time]
            is_new = any(self.port.family(use) != self.port.family(value) for use in results)
            if is_new and (links := [link for use in results for link in self.pairing.links(use)]):
                yield links

    def _suspects(self, use: Use) -> Iterator[Link]:
        """The wrong arrays that the author of `use` had in hand, earliest first."""
        if use.is_output and use.call and not self.port.trace.children(use.call) and self.port.inputs(use.call):
            for link in self._expected_input(use, self.port.inputs(use.call)[0])[:1]:
                if link.is_whole and (link.error > self.noise.tolerance(link) or link.is_scrambled):
                    yield link
        for source in sorted(self.port.sources(use), key=lambda source: self.port.origin(source).time):
            if source.is_output and source.call in self.port.layers and not self.pairing.is_firm(source):
                continue  # The reference has no layer that does this one's job.
            for link in self.pairing.links(source):
                if link in self.unexplained and not is_mask(source.array) and not self._is_vindicated(source):
                    yield Link(source, link.reference, link.alignment)

    def _expected_input(self, result: Use, entering: Use) -> list[Link]:
        """What a module with no children should have been given: by its counterpart, or by the twin of its result."""
        if self.pairing.is_firm(result):
            return self.pairing.expected(entering)
        run = self.pairing.reference
        origins = [run.origin(link.reference) for link in self.pairing.links(result)]
        makers = [use.call for use in origins if use.is_output and use.call and use.call not in run.layers]
        wanted = [use for call in makers if not run.trace.children(call) for use in run.inputs(call)[:1]]
        links = [Link.between(entering, use) for use in wanted if not is_mask(use.array)]
        return [link for link in links if not self._is_claimed(link.reference)]

    def _is_claimed(self, wanted: Use) -> bool:
        return any(link.error <= self.tolerance(link) for link in self.pairing.claims(wanted))

    def _is_vindicated(self, value: Use) -> bool:
        results = self._dependents(value, callers=False)
        return any(all(link.error <= self.tolerance(link) for link in links) for links in results)

    def _convict(self, link: Link) -> Verdict:
        blame: Blame = trace_back(self.pairing, link, self._suspects)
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
        elif finding and finding.fault == "weights":
            first, module = scene.link, scene.module
        return Verdict(finding.module if finding and finding.module else module, first, self._scene(first), finding)

    def _later_cause(self, scene: Scene) -> tuple[Scene, Finding] | None:
        """A cause soon after, confirmed on the reference's arrays. Then this difference was harmless, or part of it."""
        if not self.pairing.is_firm(scene.link.port):
            return None
        time = scene.link.port.time
        following = (use for use in self.port.timeline[time + 1 : time + _LOOKAHEAD] if self.port.origin(use) is use)
        links = (link for use in following if not self.pairing.is_firm(use) for link in self.pairing.links(use))
        found = diagnose([self._scene(link) for link in links if link.error > self.tolerance(link)], OF_STEPS)
        # Scaled query weights do change the attention's scale, but they are the nearer cause.
        return None if found and found[1].kind == "attention_scale" and scene.misplaced else found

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
