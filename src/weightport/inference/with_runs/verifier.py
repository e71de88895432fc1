"""Decides which matches the runs have proved. An output that agrees proves nothing of a weight that it never saw."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, islice

from weightport.inference.layers.layer import Layer, Part
from weightport.inference.matches.candidates import input_key
from weightport.inference.matches.findings import MOST_ALTERNATIVES, Finding
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match
from weightport.inference.matches.variations import cut_open, other_layouts, other_orders
from weightport.inference.with_runs.measurement import Measurement
from weightport.inference.with_runs.probes import Probe
from weightport.inference.with_runs.trials import Trials

_NEARBY = 16
"""How many probes past a layer its effect is looked for before a whole run is made."""
_VERIFIED = "Verified against the reference's activations."


class Verifier:
    def __init__(self, trials: Trials, measurement: Measurement) -> None:
        self._trials, self._measurement, self._guess = trials, measurement, measurement.guess
        self._probes, self._candidates = trials.probes, trials.guesser.candidates
        self._limit = max(0.01, 4 * trials.floor)
        self._agrees = self._is_good(trials.probes[-1])
        self._effects: dict[tuple[str, ...], bool] = {}

    def findings(self) -> list[Finding]:
        matches = self._guess.matches
        proved = set(filter(self._is_proved, matches))
        if self._agrees:
            # The search may have left anything in a vector that has no effect. It takes what the rest now leave.
            self._guess = self._trials.guesser.complete(m for m in matches if m in proved or m.first.rank > 1)
            matches = self._guess.matches
        unproved = set(matches) - proved
        return [Finding(match, _VERIFIED) if match in proved else self._doubted(match, unproved) for match in matches]

    def _is_proved(self, match: Match) -> bool:
        """By its output if nothing could take its place, or else by an effect that vanishes when it is disturbed."""
        layer = match.first
        is_plain = bool(layer.call and match.sources) and not (
            layer.is_loose or match.is_fused or match.reorders_outputs
        )
        has_twin = is_plain and self._is_good(self._probes[self._place(layer)])
        if has_twin and not self._candidates.is_ambiguous(match.sources[0]):
            return True
        following = self._probes[self._place(layer) : self._place(layer) + _NEARBY] if layer.call else ()
        if not layer.main.is_float or not (self._agrees or any(map(self._is_good, following))):
            return False
        repeats = tuple(member.series for member in (layer, *match.sources))
        if repeats not in self._effects:
            self._effects[repeats] = self._matters(match)
        if self._effects[repeats]:
            return True
        # A head whose output the run throws away is right if it alone reads its input.
        return has_twin and not self._has_siblings(match) and not any(cut_open(match))

    def _is_good(self, probe: Probe) -> bool:
        return self._measurement.error(probe) <= self._limit

    def _place(self, layer: Layer) -> int:
        """The index of the probe at the end of the layer's call."""
        return self._trials.indices.get((layer.taken_from or layer, "output"), 0)

    def _matters(self, match: Match) -> bool:
        """Whether the run depends on each of its pieces and, if it hides three, on their order."""
        pieces = match.sources if len(match.sources) > 1 else match.targets
        if not all(self._shows(match, self._guess, piece.main) for piece in pieces):
            return False
        is_hidden = bool(match.sources) and not match.wiring.cut and self._candidates.may_be_fused(match.sources[0])
        thirds = [cut for cut in cut_open(match) if len(cut.widths) == 3][:2][-1:] if is_hidden else []
        swaps = (cut.rewired(order=order) for cut in thirds for order in ((1, 0, 2), (0, 2, 1)))
        others = [other for other in self._guess.matches if other is not match]
        return all(self._shows(match, self._trials.guesser.complete([*others, swap])) for swap in swaps if swap.fits)

    def _shows(self, match: Match, guess: Guess, disturbed: Part | None = None) -> bool:
        """Whether this change to a match spoils some later activation that agreed with the reference."""
        last = len(self._probes) - 1
        for reach in dict.fromkeys((min(self._place(match.first) + _NEARBY, last), last)):
            changed = self._trials.read(guess, reach, disturbed)
            witnesses = (
                probe for probe in self._probes[: reach + 1] if _is_witness(probe, match) and self._is_good(probe)
            )
            if any(changed.error(probe) > max(2 * self._measurement.error(probe), 1e-4) for probe in witnesses):
                return True
        return False

    def _has_siblings(self, match: Match) -> bool:
        own = input_key(match.sources[0])
        return any(all(input_key(source) == own for source in other.sources) for other in self._others(match))

    def _others(self, match: Match) -> Iterable[Match]:
        options = self._candidates.options(match.first)
        return (other for other in options if other.sources not in ((), match.sources) and not other.wiring.window)

    def _doubted(self, match: Match, unproved: Collection[Match]) -> Finding:
        rivals = self._rivals(match, unproved)
        if match.first.rank < 2 and (self._agrees or not match.first.main.is_float):
            is_counter = not match.first.main.is_float and match.first.size == 1
            if not match.sources and (is_counter or not rivals):
                return Finding(match, "The source has nothing for it, and it has no effect on this run.")
            if match.sources and (is_counter or not rivals or self._moves_with_its_layer(match)):
                return Finding(match, "It has no effect on this run, and is what its layer has left.")
        doubt = "the run does not depend on it" if self._agrees else "the runs disagree before they could confirm it"
        others = chain(rivals, other_orders(match), other_layouts(match))
        return Finding(match, f"Guessed: {doubt}.", True, list(islice(others, MOST_ALTERNATIVES)))

    def _rivals(self, match: Match, unproved: Collection[Match]) -> Sequence[Match]:
        """The other sources that neither a proved match nor a repeat of this one has."""

        def is_open(source: Layer) -> bool:
            holder = self._guess.holders.get(source.main)
            return holder is None or (holder in unproved and holder.first.series != match.first.series)

        rivals = [other for other in self._others(match) if all(map(is_open, other.sources))]
        place = match.sources[0].position if match.sources else 0
        return [self._guess.styled(rival) for rival in sorted(rivals, key=lambda r: abs(r.sources[0].position - place))]

    def _moves_with_its_layer(self, match: Match) -> bool:
        """Whether the rest of the source's module went to the target's module, or to one inside it."""
        theirs = match.sources[0].call
        near = (other for other in self._guess.matches if other is not match and other.first.is_within(match.first))
        return theirs is not None and any(source.call is theirs for other in near for source in other.sources)


def _is_witness(probe: Probe, match: Match) -> bool:
    """Whether a probe can show that a layer has the right place. Its own cannot, nor can a norm's that it feeds."""
    if probe.side == "result" or match.first.is_loose:
        return True
    return set(probe.layers).isdisjoint(match.targets) and any(layer.rank > 1 for layer in probe.layers)
