"""Matching without a run, from shapes, repeated structure, names and order.

All the repeats of a layer are matched at once, through the first of them, so depth costs next to nothing.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from weightport.core.names import natural_key
from weightport.inference.layers import naming
from weightport.inference.layers.layer import Layer
from weightport.inference.matches.candidates import Candidates
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match
from weightport.inference.matches.priors import implausibility, likeness

Series = dict[Layer, list[Layer]]
"""The repeats of each layer that has some, under the first."""

_CLOSE = 1.75
"""Options whose structure is this near to the best one's are its rivals."""
_CROWD = 10_000
_STRETCH = 12
_PIECE_ORDER = ("query", "key", "value", "gate", "up")


@dataclass(frozen=True)
class Choice:
    match: Match
    rivals: Sequence[Match] = ()
    """The other matches that structure allows for the same target or source, in the first block."""
    first: Match | None = None
    """Its counterpart in the first block, if it is a repeat."""
    has_more_rivals: bool = False


def choose(sources: Sequence[Layer], targets: Sequence[Layer]) -> list[Choice]:
    """A choice for every target layer."""
    guess, choices = Guess(), []
    blocks = _block_sizes(sources) | _block_sizes(targets)

    def pair(*, repeated: bool, with_loose_vectors: bool) -> list[Choice]:
        left = _remaining(sources, guess, True), _remaining(targets, guess, with_loose_vectors)
        series = _harmonized(*map(_series, left)) if repeated else [{layer: [layer] for layer in side} for side in left]
        lengths = [length for length in _lengths(*series) if length > 1 or not repeated]
        return [choice for length in lengths for choice in _Round(series, length, blocks, guess).choices()]

    # Repeats are surer than single layers, and a loose vector takes only what whole layers leave.
    for with_loose_vectors, repeated in product((False, True), (True, False)):
        while found := pair(repeated=repeated, with_loose_vectors=with_loose_vectors):
            choices += found
    candidates = Candidates(sources, ())
    for _ in ("layers", "their biases"):
        for target in _remaining(targets, guess, True):
            choices.append(_last_resort(target, candidates, guess))
            guess.add(choices[-1].match)
    return sorted(choices, key=lambda choice: choice.match.first.position)


def _remaining(layers: Iterable[Layer], guess: Guess, with_loose_vectors: bool) -> list[Layer]:
    candidates = (left for layer in layers for left in ([layer] if guess.is_free(layer) else layer.detached.values()))
    return [
        layer
        for layer in candidates
        if guess.is_free(layer) and (with_loose_vectors or not layer.is_loose or layer.rank > 1)
    ]


def _series(layers: Iterable[Layer]) -> Series:
    groups: dict[Hashable, list[Layer]] = {}
    for layer in sorted(layers, key=lambda layer: natural_key(layer.name)):
        groups.setdefault((layer.series, len(layer.shape)), []).append(layer)
    return {members[0]: members for members in groups.values()}


def _harmonized(sources: Series, targets: Series) -> list[Series]:
    """A series that holds several layers of each block, which the other side names apart, is dealt into several."""

    def dealt(own: Series, others: Series) -> Series:
        lengths = {(len(members), first.depth) for first, members in others.items()}
        result: Series = {}
        for first, members in own.items():
            count, theirs = len(members), [length for length, depth in lengths if depth == first.depth and length > 1]
            is_dealt = not any(length % count == 0 for length in theirs)
            hands = min((count // length for length in theirs if is_dealt and count % length == 0), default=1)
            result |= {members[hand]: members[hand::hands] for hand in range(hands)}
        return result

    return [dealt(sources, targets), dealt(targets, sources)]


def _lengths(sources: Series, targets: Series) -> list[int]:
    return sorted(set(map(len, sources.values())) & set(map(len, targets.values())), reverse=True)


def _block_sizes(layers: Iterable[Layer]) -> dict[Layer, int]:
    """How many matrix elements the numbered block around each layer has, which no fusing or renaming changes."""
    blocks = {layer: _block_of(layer) for layer in layers}
    sizes: Counter[str] = Counter()
    for layer, block in blocks.items():
        sizes[block] += layer.size * (layer.rank > 1 and layer.kind != "embedding" and bool(block))
    return {member: sizes[block] for layer, block in blocks.items() for member in (layer, *layer.detached.values())}


def _block_of(layer: Layer) -> str:
    number = naming.NUMBER.search(naming.parent_of(layer.name))
    return layer.name[: number.end()] if number else ""


class _Round:
    """Pairs the series of one length, the surest first."""

    def __init__(self, series: Sequence[Series], length: int, blocks: dict[Layer, int], guess: Guess) -> None:
        sides = [[first for first, members in side.items() if len(members) == length] for side in series]
        self._sources, self._targets = (sorted(side, key=_expected_order) for side in sides)
        self._members = {first: side[first] for side, firsts in zip(series, sides, strict=True) for first in firsts}
        self._blocks, self._guess = blocks, guess
        self._is_crowded = len(self._sources) * len(self._targets) > _CROWD
        self._ranks = self._ranked(self._sources) | self._ranked(self._targets)

    def choices(self) -> Iterator[Choice]:
        options = {match: self._structure(match) for match in self._options() if self._is_usable(match)}
        involving: dict[Layer, list[Match]] = {}
        ranked = sorted(options, key=lambda match: options[match] - 4 * likeness(match) + self._disorder(match))
        for match in ranked:
            for layer in (*match.sources, *match.targets):
                involving.setdefault(layer, []).append(match)
        for match in ranked:
            if all(map(self._guess.is_free, (*match.sources, *match.targets))):
                others = dict.fromkeys(
                    other for layer in (*match.targets, *match.sources) for other in involving[layer]
                )
                rivals = [other for other in others if other != match and options[other] < options[match] + _CLOSE]
                yield from self._repeated(match, rivals)

    def _options(self) -> Iterator[Match]:
        """In a crowd, only sources at about the target's own depth are looked at, or the work would be quadratic."""
        count = len(self._targets)
        step = _STRETCH if self._is_crowded else max(count, 1)
        for start in range(0, count, step):
            low, high = (edge * len(self._sources) // count for edge in (start, start + step))
            targets = self._targets[start : start + step]
            candidates = Candidates(self._sources[max(low - _STRETCH // 2, 0) : high + _STRETCH // 2], targets)
            yield from (match for target in targets for match in candidates.options(target))

    def _is_usable(self, match: Match) -> bool:
        if match.special or match.wiring.window or not all(source in self._members for source in match.sources):
            return False
        sizes = [
            [sum(layer.size for layer in layers) for layers in self._instances(side)]
            for side in (match.sources, match.targets)
        ]
        return sizes[0] == sizes[1]

    def _instances(self, firsts: Sequence[Layer]) -> Iterator[tuple[Layer, ...]]:
        return zip(*(self._members[first] for first in firsts), strict=True)

    def _structure(self, match: Match) -> float:
        sizes = self._blocks[match.sources[0]], self._blocks[match.first]
        return implausibility(match) + 2 * (all(sizes) and abs(sizes[0] - sizes[1]) > 0.02 * max(sizes))

    def _disorder(self, match: Match) -> float:
        return 1.5 * abs(self._ranks[match.sources[0]] - self._ranks[match.targets[0]]) * (not match.is_fused)

    def _ranked(self, layers: Sequence[Layer]) -> dict[Layer, float]:
        """From 0 to 1, the place of each among those that structure does not tell from it."""
        alike: dict[Hashable, list[Layer]] = {}
        for layer in layers:
            block = self._blocks[layer] if len(self._members[layer]) > 1 else 0
            alike.setdefault((layer.size, layer.rank, layer.is_loose, block), []).append(layer)
        return {layer: (place + 0.5) / len(group) for group in alike.values() for place, layer in enumerate(group)}

    def _repeated(self, first: Match, rivals: Sequence[Match]) -> Iterator[Choice]:
        for sources, targets in zip(self._instances(first.sources), self._instances(first.targets), strict=True):
            match = replace(first, sources=sources, targets=targets)
            if match.fits:
                self._guess.add(match)
                yield Choice(match, rivals, first, self._is_crowded)


def _expected_order(layer: Layer) -> tuple[int, int, int]:
    """Files are sorted by name, so words say more of when a layer runs than its place does."""
    late = bool(layer.words & {"feedforward", "final", "out", "post"}) and "attention" not in layer.words
    stage = 1 if "cross" in layer.words else 2 * late
    piece = next((place for place, word in enumerate(_PIECE_ORDER) if word in layer.words), len(_PIECE_ORDER))
    return stage, piece, layer.position


def _last_resort(target: Layer, candidates: Candidates, guess: Guess) -> Choice:
    """A cropped source, a table that another layer has too, or nothing."""

    def is_possible(match: Match) -> bool:
        may_share = target.rank > 1 and not target.cell and any(layer.is_table for layer in (*match.sources, target))
        return may_share or all(map(guess.is_free, match.sources))

    options = sorted(filter(is_possible, candidates.options(target)), key=lambda m: implausibility(m) - 4 * likeness(m))
    rivals = [match for match in candidates.options(target) if match.sources] if target.cell else options
    return Choice(options[0], [match for match in rivals if match != options[0]])
