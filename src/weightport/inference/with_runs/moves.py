"""The changes to a guess that only a run can judge."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, combinations, islice, permutations, product, zip_longest
from math import gcd

from weightport.comparison.arrays.layouts import divisors
from weightport.inference.layers.layer import Layer, words_of
from weightport.inference.matches.candidates import input_key
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match, input_width
from weightport.inference.matches.variations import cut_open, halved, other_orders
from weightport.tracing import Call, Trace

Move = Sequence[Match]
"""Matches to make at once."""

_ROTARY = re.compile("rope|rotary", re.IGNORECASE)
_MOST_SIZES = 7
_MOST_SIZES_WITH_ORDERS = 4
_MOST_SIZES_IN_PART = 3
_MOST_VECTORS = 6
_MOST_DEALS = 48
_USUAL_HEAD_SIZES = (64, 128, 32, 80, 96, 256)


def in_turn(kinds: Iterable[Iterable[Move]]) -> Iterator[Move]:
    """The first move of each kind, then the second of each, and so on."""
    return (move for moves in zip_longest(*kinds) for move in moves if move)


def shifted(match: Match) -> Iterator[Match]:
    """For a norm that multiplies by 1 + g on one side only."""
    is_gain = len(match.sources) == 1 and match.first.rank == 1 and match.first.main.is_float
    if is_gain and not match.sources[0].taken_from:
        yield from (replace(match, shift=shift) for shift in (1, -1, 0))


def mirrored(vector: Layer, neighbours: Sequence[Layer], guess: Guess) -> Iterator[Match]:
    """A loose vector as the bias of a neighbouring matrix, and so wired as that is."""
    vectors = [layer for layer in neighbours if layer.is_loose and layer.rank == 1]
    for match in dict.fromkeys(guess.of[layer] for layer in neighbours if layer.rank > 1 and vector in vectors):
        biases = tuple(source.detached["bias"] for source in match.sources if "bias" in source.detached)
        if biases and len(biases) == len(match.sources) and not match.is_complete:
            for targets in permutations(vectors, len(match.targets)):
                if vector in targets:
                    yield Match(biases, targets, replace(match.wiring, axis=0))


def as_norm(norm: Layer, vectors: Sequence[Layer]) -> Iterator[Move]:
    """Any two loose vectors as its gain and its bias. Either alone may bring the run no nearer."""
    for gain, bias in permutations([vector for vector in vectors if vector.size == norm.size][:_MOST_VECTORS], 2):
        yield [Match((norm,), (gain,)), Match((norm.detached["bias"],), (bias,))]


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


def cells_reshuffled(matches: Sequence[Match]) -> Iterator[Move]:
    """Every way to deal out recurrent cells of equal sizes, such as the two directions of each layer."""
    alike: dict[object, list[Match]] = {}
    for match in matches:
        alike.setdefault(match.first.cell and match.first.cell.signature, []).append(match)
    groups = [group[:4] for group in alike.values()]
    for dealt in islice(product(*map(permutations, groups)), _MOST_DEALS):
        yield [replace(own, sources=other.sources) for own, other in zip(chain(*groups), chain(*dealt), strict=True)]


@dataclass(frozen=True)
class HeadSizes:
    """The variations that need a guess at a head size. Sizes that the models are seen to use come first."""

    seen: Collection[int]
    rotary: Collection[int]
    """Those seen in the calls of modules for rotary embeddings."""

    @classmethod
    def seen_in(cls, *traces: Trace) -> HeadSizes:
        calls = [call for trace in traces for call in trace.calls]
        rotary = [call for call in calls if _ROTARY.search(call.type)]
        widths = {array.shape[-1] for call in rotary for array in call.outputs.values() if array.ndim}
        shapes = {array.shape for call in calls for array in (*call.inputs.values(), *call.outputs.values())}
        return cls(_settings(calls).union(*shapes), _settings(rotary) | widths)

    def interleaved(self, match: Match) -> Iterator[Match]:
        """With the pieces of a fused side stored head by head, or in another order."""
        if match.sources[0].depth < 2:
            return
        if match.is_fused:
            side = "target_heads" if len(match.sources) > 1 else "source_heads"
            regrouped = [match.rewired(**{side: heads}) for heads in self._head_counts(match.widths)]
            yield from regrouped
            yield from (other for variant in regrouped[:_MOST_SIZES_WITH_ORDERS] for other in other_orders(variant))
        for cut in cut_open(match):
            yield from other_orders(cut)
            counts = () if match.is_fused else self._head_counts(cut.widths)
            regrouped = [cut.rewired(**{side: heads}) for heads in counts for side in ("source_heads", "target_heads")]
            yield from regrouped
            yield from (other for variant in regrouped[:_MOST_SIZES_WITH_ORDERS] for other in other_orders(variant))

    def rotated(self, matches: Sequence[Match]) -> Iterator[Move]:
        """With the rotary pairs of two pieces reordered. That shows only when both queries and keys have it."""
        return in_turn(self._rotations(first, second) for first, second in _queries_and_keys(matches))

    def _rotations(self, first: _Piece, second: _Piece) -> Iterator[Move]:
        common = gcd(first.match.widths[first.index], second.match.widths[second.index])
        for place, size in enumerate(self._ranked([size for size in divisors(common) if size > 2 and size % 2 == 0])):
            for width, span in [(size, None), *(self._parts_of_head(size) if place < _MOST_SIZES_IN_PART else ())]:
                for pairs in dict.fromkeys([(2, width // 2), (width // 2, 2)]):
                    yield [match.rewired(pairs=pairs, span=span) for match in _marked(first, second)]

    def _parts_of_head(self, size: int) -> Iterator[tuple[int, tuple[int, int]]]:
        """The widths of the parts that may rotate, each with its `Wiring.span`."""
        for width in sorted(self.rotary or (size // 2, size // 4), reverse=True):
            if 2 < width < size and width % 2 == 0:
                yield from ((width, (size, start)) for start in (0, size - width))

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


def _settings(calls: Sequence[Call]) -> set[int]:
    return {value for call in calls for value in call.attributes.values() if type(value) is int}


def halves_swapped(matches: Sequence[Match]) -> Iterator[Move]:
    """For what both sides fuse without widening: keys and values with few heads, or a scale and a shift."""
    plain = (match for match in matches if len(match.widths) == 1 and match.sources[0].depth == 2)
    return ([cut.rewired(order=(1, 0))] for match in plain for cut in halved(match))


@dataclass(frozen=True)
class _Piece:
    match: Match
    index: int

    @property
    def words(self) -> frozenset[str]:
        sides = [side for side in (self.match.sources, self.match.targets) if len(side) == len(self.match.widths)]
        return words_of(side[self.index] for side in sides)


def _marked(first: _Piece, second: _Piece) -> list[Match]:
    """Their matches, with these as the pieces whose pairs are reordered."""
    if first.match is second.match:
        return [first.match.rewired(paired=(first.index, second.index))]
    return [piece.match.rewired(paired=(piece.index,)) for piece in (first, second)]


def _siblings(matches: Sequence[Match]) -> list[list[Match]]:
    """The matches of matrices, grouped by the activation that they read."""
    groups: dict[object, list[Match]] = {}
    for match in matches:
        if match.sources[0].depth == 2:
            groups.setdefault(input_key(match.sources[0]), []).append(match)
    return list(groups.values())


def _with_three_pieces(siblings: Sequence[Match]) -> Iterator[Sequence[Match]]:
    """The ways to see queries, keys and values in them."""
    count = sum(len(match.widths) for match in siblings)
    if count > 2:
        yield siblings
    for match in siblings:
        if count == 2:
            yield from ([cut, *(other for other in siblings if other is not match)] for cut in halved(match))
        if not match.is_fused:
            yield from ([cut] for cut in cut_open(match) if len(cut.widths) == 3)


def _queries_and_keys(matches: Sequence[Match]) -> list[tuple[_Piece, _Piece]]:
    """The couples of pieces that could be one attention's queries and keys: those named so, or else any."""
    couples: list[tuple[_Piece, _Piece]] = []
    for group in (group for siblings in _siblings(matches) for group in _with_three_pieces(siblings)):
        if not any(match.wiring.pairs for match in group):
            pieces = [_Piece(match, index) for match in group for index in range(len(match.widths))]
            named = [piece for piece in pieces if piece.words & {"query", "key", "value"} in ({"query"}, {"key"})]
            couples += combinations(named if len(named) == 2 else pieces, 2)
    return couples
