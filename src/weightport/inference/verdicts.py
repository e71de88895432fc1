"""Decides which matches the runs have proved. An output that agrees proves nothing of a weight that never reached it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, islice

from weightport.inference.catalog import feed
from weightport.inference.findings import Finding
from weightport.inference.layers import Layer, Part
from weightport.inference.marks import Mark, Reading
from weightport.inference.matches import Match
from weightport.inference.trials import Trials
from weightport.inference.variations import relaid, reordered

_NEARBY = 16
"""How many marks past a layer its effect is looked for before a whole run is made."""
_MOST_ALTERNATIVES = 3


class Judge:
    def __init__(self, trials: Trials, reading: Reading) -> None:
        self._trials, self._reading, self._guess = trials, reading, reading.guess
        self._limit = max(0.01, 4 * trials.floor)
        self._indices = {(layer, mark.side): index for index, mark in enumerate(trials.marks) for layer in mark.layers}
        self._agrees = self._is_good(trials.marks[-1])
        self._effects: dict[str, bool] = {}

    def findings(self) -> list[Finding]:
        evidence = {match: self._evidence(match) for match in self._guess.matches}
        unproved = {match for match, found in evidence.items() if not found}
        return [
            Finding(match, found) if found else self._unproved(match, unproved) for match, found in evidence.items()
        ]

    def _evidence(self, match: Match) -> str | None:
        layer = match.first
        own = [
            self._trials.marks[self._indices[layer, side]]
            for side in ("input", "output")
            if (layer, side) in self._indices
        ]
        is_plain = not layer.is_loose and not match.is_fused and bool(match.sources) and bool(own)
        if is_plain and self._is_good(own[-1]) and not self._trials.guesser.catalog.is_ambiguous(match.sources[0]):
            return "Verified: the layer's output equals its twin's."
        if not layer.lead.is_float or not (self._agrees or self._is_followed_by_agreement(layer)):
            return None
        if layer.series not in self._effects:
            self._effects[layer.series] = all(self._has_effect(layer, part) for part in _pieces(match))
        if self._effects[layer.series]:
            return "Verified: what follows agrees with the reference, and no longer does if this is disturbed."
        is_last = (
            is_plain and self._is_good(own[-1]) and not self._rivals(match, set(self._guess.matches), same_input=True)
        )
        return "Verified: the layer's output equals its twin's." if is_last else None

    def _is_good(self, mark: Mark) -> bool:
        return self._reading.error(mark) <= self._limit

    def _place(self, layer: Layer) -> int:
        """The index of the last mark that the layer has, or else of the first that could show it."""
        return self._indices.get((layer.home or layer, "output"), 0)

    def _is_followed_by_agreement(self, layer: Layer) -> bool:
        marks = self._trials.marks[self._place(layer) :][:_NEARBY]
        return layer.call is not None and any(map(self._is_good, marks))

    def _has_effect(self, layer: Layer, part: Part) -> bool:
        """Whether spoiling a tensor spoils some later activation that agreed with the reference."""
        marks, own = self._trials.marks, self._guess.of[layer].targets
        for reach in dict.fromkeys((min(self._place(layer) + _NEARBY, len(marks) - 1), len(marks) - 1)):
            spoiled = self._trials.read(self._guess, reach, part)
            later = (mark for mark in marks[: reach + 1] if layer.is_loose or not set(own) & set(mark.layers))
            for mark in filter(self._is_good, later):
                if spoiled.error(mark) > max(2 * self._reading.error(mark), 1e-4):
                    return True
        return False

    def _unproved(self, match: Match, unproved: set[Match]) -> Finding:
        rivals = self._rivals(match, unproved, same_input=False)
        layer = match.first
        if self._agrees or not layer.lead.is_float:
            if match.special in ("leave", "zeros") and not rivals and layer.rank < 2:
                return Finding(match, "The source has nothing for it, and it has no effect on this run.")
            if layer.rank < 2 and match.sources and (not rivals or self._moves_with_its_layer(match)):
                return Finding(match, "It has no effect on this run, and is what its layer has left.")
        doubt = "the run does not depend on it" if self._agrees else "the runs disagree before they could confirm it"
        others = chain(rivals, reordered(match), relaid(match))
        return Finding(match, f"Guessed: {doubt}.", True, list(islice(others, _MOST_ALTERNATIVES)))

    def _rivals(self, match: Match, unproved: set[Match], *, same_input: bool) -> list[Match]:
        """Other sources that no proved match has."""

        def is_open(source: Layer) -> bool:
            holder = self._guess.holders.get(source.lead)
            is_free = holder is None or (holder in unproved and holder.first.series != match.first.series)
            return is_free and (not same_input or feed(source) == feed(match.sources[0]))

        options = self._trials.guesser.catalog.options(match.first)
        return [
            other
            for other in options
            if other.sources
            and not other.wiring.window
            and other.sources != match.sources
            and all(map(is_open, other.sources))
        ]

    def _moves_with_its_layer(self, match: Match) -> bool:
        """Whether the rest of the source's module went to the target's, or to one inside it."""
        source, target = match.sources[0], match.first
        return any(
            other is not match
            and any(layer.call is source.call for layer in other.sources)
            and _is_within(other.first, target)
            for other in self._guess.matches
        )


def _is_within(layer: Layer, owner: Layer) -> bool:
    return bool(layer.call and owner.call and owner.call.index in (layer.call.index, layer.call.parent))


def _pieces(match: Match) -> Iterator[Part]:
    side: Sequence[Layer] = match.sources if len(match.sources) > 1 else match.targets
    return (layer.lead for layer in side)
