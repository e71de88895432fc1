"""The changes to a guess that only a run can judge."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, permutations
from math import gcd

from weightport.comparison.arrays.layouts import divisors
from weightport.inference.layers.layer import Layer, words_of
from weightport.inference.matches.candidates import input_key
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match, input_width
from weightport.inference.matches.variations import cuts, other_orders
from weightport.tracing import Trace

Move = Sequence[Match]
"""Matches to make at once."""

_MOST_SIZES = 7
_MOST_SIZES_WITH_ORDERS = 4
_USUAL_HEAD_SIZES = (64, 128, 32, 80, 96, 256)


def shifted(match: Match) -> Iterator[Match]:
    """For a norm that multiplies by 1 + g on one side only."""
    if (
        len(match.sources) == 1
        and match.first.rank == 1
        and not match.sources[0].taken_from
        and match.first.main.is_float
    ):
        yield from (replace(match, shift=shift) for shift in (1, -1, 0))


def mirrored(vector: Layer, neighbours: Sequence[Layer], guess: Guess) -> Iterator[Match]:
    """A loose vector as the bias of a neighbouring matrix, and so wired as that is."""
    vectors = [layer for layer in neighbours if layer.is_loose and layer.rank == 1]
    for match in dict.fromkeys(guess.of[layer] for layer in neighbours if layer.rank > 1 and vector in vectors):
        biases = tuple(source.detached["bias"] for source in match.sources if "bias" in source.parts)
        if biases and len(biases) == len(match.sources) and not match.is_complete:
            for targets in permutations(vectors, len(match.targets)):
                if vector in targets:
                    yield Match(biases, targets, replace(match.wiring, axis=0))


def reshuffled(matches: Sequence[Match]) -> Iterator[Move]:
    """Every way to deal out loose matrices of one shape, for when nothing shows until several are right at once."""
    alike: dict[object, list[Match]] = {}
    for match in matches:
        if match.first.rank > 1 and not match.is_fused and (match.first.is_loose or match.sources[0].is_loose):
            alike.setdefault((match.first.size, match.sources[0].shape), []).append(match)
    for group in (group[:4] for group in alike.values() if len(group) > 1):
        for sources in permutations(match.sources for match in group):
            for layout in (0, 1):
                yield [replace(match, sources=own, layout=layout) for match, own in zip(group, sources, strict=True)]


@dataclass(frozen=True)
class HeadSizes:
    """The variations that need a guess at a head size. Sizes that the models are seen to use come first."""

    seen: Collection[int]

    @classmethod
    def seen_in(cls, *traces: Trace) -> HeadSizes:
        calls = [call for trace in traces for call in trace.calls]
        shapes = {array.shape for call in calls for array in (*call.inputs.values(), *call.outputs.values())}
        settings = {value for call in calls for value in call.attributes.values() if type(value) is int}
        return cls(settings.union(*shapes))

    def interleaved(self, match: Match) -> Iterator[Match]:
        """With the pieces of a fused side stored head by head, or in another order."""
        if match.sources[0].depth < 2:
            return
        if match.is_fused:
            side = "target_heads" if len(match.sources) > 1 else "source_heads"
            regrouped = [match.rewired(**{side: heads}) for heads in self._head_counts(match.widths)]
            yield from regrouped
            yield from (other for variant in regrouped[:_MOST_SIZES_WITH_ORDERS] for other in other_orders(variant))
        for cut in cuts(match):
            yield from other_orders(match.rewired(cut=cut))
            for heads in self._head_counts(cut):
                yield match.rewired(cut=cut, source_heads=heads, target_heads=1)
                yield match.rewired(cut=cut, source_heads=1, target_heads=heads)

    def rotated(self, matches: Sequence[Match]) -> Iterator[Move]:
        """With the rotary pairs of two pieces reordered. That shows only when both queries and keys have it."""
        for first, second in _queries_and_keys(matches):
            common = gcd(first.match.widths[first.index], second.match.widths[second.index])
            for size in self._ranked([size for size in divisors(common) if size > 2 and size % 2 == 0]):
                for pairs in dict.fromkeys([(2, size // 2), (size // 2, 2)]):
                    if first.match is second.match:
                        yield [first.match.rewired(pairs=pairs, paired=(first.index, second.index))]
                    else:
                        yield [piece.match.rewired(pairs=pairs, paired=(piece.index,)) for piece in (first, second)]

    def reflattened(self, match: Match) -> Iterator[Match]:
        """For a layer that reads a flattened image, with channels first in one model and last in the other."""
        if not match.is_fused and match.sources[0].depth == 2:
            axis, width = -1 - match.sources[0].output_axis, input_width(match.sources[0])
            for channels in (size for size in divisors(width)[1:-1] if size in self.seen):
                for pairs in ((channels, width // channels), (width // channels, channels)):
                    yield match.rewired(axis=axis, pairs=pairs)

    def _head_counts(self, widths: Sequence[int]) -> list[int]:
        common = gcd(*widths)
        counts = [common // size for size in self._ranked(divisors(common)[1:-1])]
        return [*counts, common]  # With as many heads as features, the pieces simply alternate.

    def _ranked(self, sizes: Sequence[int]) -> list[int]:
        def doubt(size: int) -> tuple[bool, bool, bool, int]:
            return size > 256, size not in self.seen, size not in _USUAL_HEAD_SIZES, -size

        return sorted(sizes, key=doubt)[:_MOST_SIZES]


@dataclass(frozen=True)
class _Piece:
    match: Match
    index: int

    @property
    def words(self) -> frozenset[str]:
        sides = [side for side in (self.match.sources, self.match.targets) if len(side) == len(self.match.widths)]
        return words_of(side[self.index] for side in sides)


def _queries_and_keys(matches: Sequence[Match]) -> list[tuple[_Piece, _Piece]]:
    """The couples of pieces that could be one attention's queries and keys: those named so, or else any."""
    usable = [match for match in matches if match.sources[0].depth == 2]
    fused = [match.rewired(cut=cut) for match in usable for cut in cuts(match) if len(cut) == 3]
    siblings: dict[object, list[_Piece]] = {}
    for match in (*usable, *fused):
        key = match if match in fused else input_key(match.sources[0])
        siblings.setdefault(key, []).extend(_Piece(match, index) for index in range(len(match.widths)))
    couples: list[tuple[_Piece, _Piece]] = []
    for pieces in siblings.values():
        if len(pieces) > 2 and not any(piece.match.wiring.pairs for piece in pieces):
            named = [piece for piece in pieces if len(piece.words & {"query", "key", "value"}) == 1]
            named = [piece for piece in named if "value" not in piece.words]
            couples += combinations(named if len(named) == 2 else pieces, 2)
    return couples
