"""Other ways in which the same layers could be matched."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, permutations
from math import gcd

from weightport.comparison.layouts import divisors
from weightport.inference.matches import Match, as_matrix
from weightport.tracing import Trace

_MOST_GUESSES = 7
_USUAL_HEAD_SIZES = (64, 128, 32, 80, 96, 256)


def relaid(match: Match) -> Iterator[Match]:
    """In every other layout."""
    if not match.special:
        yield from (replace(match, layout=layout) for layout in range(len(match.layouts)) if layout != match.layout)


def reordered(match: Match) -> Iterator[Match]:
    """With its pieces in every other order."""
    if match.special:
        return
    count = len(match.widths)
    for order in list(permutations(range(count)))[1:]:
        paired = tuple(sorted(order.index(piece) for piece in match.wiring.paired)) if match.wiring.pairs else (0,)
        if len(match.sources) > 1:
            sources = tuple(match.sources[piece] for piece in order)
            yield replace(match, sources=sources).rewired(paired=paired)
        elif len(match.targets) > 1:
            targets, cut = zip(*((match.targets[piece], match.widths[piece]) for piece in order), strict=True)
            yield replace(match, targets=targets).rewired(cut=cut)
        else:
            yield match.rewired(order=order)


class Sizes:
    """Guesses at head counts and head sizes. Those that the models' settings and activations show come first."""

    def __init__(self, seen: Collection[int]) -> None:
        self._seen = seen

    @classmethod
    def seen_in(cls, *traces: Trace) -> Sizes:
        calls = [call for trace in traces for call in trace.calls]
        shapes = {array.shape for call in calls for array in (*call.inputs.values(), *call.outputs.values())}
        settings = {value for call in calls for value in call.attributes.values() if type(value) is int}
        return cls(settings.union(*shapes))

    def interleaved(self, match: Match) -> Iterator[Match]:
        """With the pieces of the fused side stored head by head."""
        if match.special or match.sources[0].depth < 2:
            return
        if match.is_fused:
            side = "target_heads" if len(match.sources) > 1 else "source_heads"
            regrouped = [match.rewired(**{side: heads}) for heads in self._head_counts(match.widths)]
            yield from regrouped
            yield from (other for variant in regrouped for other in reordered(variant))
            return
        for cut in _cuts(match):
            recut = match.rewired(cut=cut)
            yield from reordered(recut)
            for heads in self._head_counts(cut):
                yield from (
                    recut.rewired(source_heads=heads, target_heads=1),
                    recut.rewired(source_heads=1, target_heads=heads),
                )

    def rotated(self, matches: Sequence[Match]) -> Iterator[tuple[Match, ...]]:
        """With the rotary pairs of two pieces reordered. That shows only when both queries and keys have it."""
        usable = [match for match in matches if not match.special and match.sources[0].depth == 2]
        recut = [
            match.rewired(cut=cut)
            for match in usable
            if len(match.widths) == 1
            for cut in _cuts(match)
            if len(cut) == 3
        ]
        couples = [
            *(
                ((match, first), (match, second))
                for match in (*usable, *recut)
                for first, second in combinations(range(len(match.widths)), 2)
            ),
            *(
                couple
                for couple in combinations(
                    [(match, piece) for match in usable for piece in range(len(match.widths))], 2
                )
                if couple[0][0] != couple[1][0]
            ),
        ]
        for couple in sorted(couples, key=_unlike_query_and_key):
            common = gcd(*(match.widths[piece] for match, piece in couple))
            for size in self._ranked([size for size in divisors(common) if size > 2 and size % 2 == 0]):
                for pairs in dict.fromkeys([(2, size // 2), (size // 2, 2)]):
                    yield tuple(
                        match.rewired(pairs=pairs, paired=tuple(piece for owner, piece in couple if owner is match))
                        for match in dict.fromkeys(match for match, _ in couple)
                    )

    def reflattened(self, match: Match) -> Iterator[Match]:
        """For a layer that reads a flattened image, with channels first in one model and last in the other."""
        if not match.special and not match.is_fused and match.sources[0].depth == 2:
            axis = -1 - match.sources[0].output_axis
            width = as_matrix(match.sources[0], axis)[axis]
            for channels in (size for size in divisors(width)[1:-1] if size in self._seen):
                for pairs in ((channels, width // channels), (width // channels, channels)):
                    yield match.rewired(axis=axis, pairs=pairs)

    def _head_counts(self, widths: Sequence[int]) -> list[int]:
        common = gcd(*widths)
        counts = [common // size for size in self._ranked(divisors(common)[1:-1])]
        return [1, *counts, common]  # With as many heads as features, the pieces simply alternate.

    def _ranked(self, sizes: Sequence[int]) -> list[int]:
        def doubt(size: int) -> tuple[bool, bool, bool, int]:
            return size not in self._seen, size not in _USUAL_HEAD_SIZES, size > 256, -size

        return sorted(sizes, key=doubt)[:_MOST_GUESSES]


def shifted(match: Match) -> Iterator[Match]:
    """For a norm that multiplies by 1 + g on one side only."""
    if len(match.sources) == 1 and match.first.rank == 1 and not match.sources[0].home and match.first.lead.is_float:
        yield from (replace(match, shift=shift) for shift in (1, -1))


def _cuts(match: Match) -> Iterator[tuple[int, ...]]:
    """The pieces that a layer might consist of when both sides keep it fused."""
    if match.is_fused:
        return
    width = sum(match.widths)
    inputs = match.sources[0].size // width
    if width > inputs:
        yield from ((width // count,) * count for count in (3, 2) if width % count == 0)
    if inputs < width < 3 * inputs and (width - inputs) % 2 == 0:
        yield (inputs, (width - inputs) // 2, (width - inputs) // 2)


def _unlike_query_and_key(couple: Sequence[tuple[Match, int]]) -> tuple[int, int]:
    """Ranks couples by the names of their pieces, and then by how early they come."""
    said: set[str] = set()
    for match, piece in couple:
        for side in (match.sources, match.targets):
            said |= side[piece].words if len(side) == len(match.widths) else set()
    return -len(said & {"query", "key"}), sum(piece for _, piece in couple)
