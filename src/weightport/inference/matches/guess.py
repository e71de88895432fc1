"""A match for every target layer, built up one at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from weightport.inference.layers.layer import Layer, Part
from weightport.inference.matches.match import Match


@dataclass
class Guess:
    """A match for every target layer."""

    of: dict[Layer, Match] = field(default_factory=dict)
    holders: dict[Part, Match] = field(default_factory=dict)
    styles: dict[tuple[str, ...], Match] = field(default_factory=dict)
    """The latest match of each sort."""

    @property
    def matches(self) -> list[Match]:
        return sorted(dict.fromkeys(self.of.values()), key=lambda match: match.first.position)

    def add(self, match: Match) -> None:
        self.of.update(dict.fromkeys(match.targets, match))
        for part in match.parts:
            self.holders.setdefault(part, match)

    def is_free(self, layer: Layer) -> bool:
        return layer.main not in self.holders

    def is_in_a_layer(self, source: Layer) -> bool:
        """Whether it has gone to a layer with a call of its own, for which there is better evidence than for others."""
        holder = self.holders.get(source.main)
        return holder is not None and not holder.first.is_loose

    def changed(self, move: Sequence[Match], position: int) -> list[Match]:
        """The matches up to a position, with these in place of those that they contradict.

        Later repeats of whatever changes are left out, so that they follow suit.
        """
        taken = frozenset().union(*(match.parts for match in move))
        ousted = [match for match in self.matches if not taken.isdisjoint(match.parts)]
        starts = {layer.series: layer.position for match in reversed(ousted) for layer in match.targets}
        unmatched = {layer for match in ousted for layer in match.targets}

        def stays(match: Match) -> bool:
            first = match.first
            end = min(starts.get(first.series, position + 1), position + 1)
            return first.position < end and first.taken_from not in unmatched

        return [*(match for match in self.matches if stays(match) and taken.isdisjoint(match.parts)), *move]

    def styled(self, match: Match) -> Match:
        """The match, arranged and shifted as the last one between such layers was."""
        model = self.styles.get(match.class_key)
        if model is None or match.special:
            return match
        return replace(match.arranged_like(model.arrangement), shift=0 if match.first.is_loose else model.shift)
