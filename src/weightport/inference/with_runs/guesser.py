"""Completes a few decided matches into a guess for the whole model, from call order, names and repeated blocks."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from weightport.inference.layers.layer import Layer
from weightport.inference.matches.candidates import Candidates
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match
from weightport.inference.matches.priors import implausibility, likeness

_REUSE = 7.0
"""The cost of taking a source that another layer has: a tie that only one side makes."""


class Guesser:
    def __init__(self, sources: Sequence[Layer], targets: Sequence[Layer], by_names: Mapping[Layer, Match]) -> None:
        """`by_names` is what headers alone suggest, for the layers that the order of calls says little about."""
        self.candidates = Candidates(sources, targets)
        self._by_names = by_names
        self._in_turn = [layer for layer in targets if _has_turn(layer)]
        self._deferred = [layer for layer in targets if not _has_turn(layer)]
        self._starts = [layer.call.index for layer in self._in_turn if layer.call]
        self._previous = dict(zip(self._in_turn[1:], self._in_turn, strict=False))
        self._slices_in_call = Counter((layer.call, layer.main.weight.name) for layer in targets)
        self._series = _Series(sources), _Series(targets)

    def complete(self, decided: Iterable[Match]) -> Guess:
        guess = Guess()
        for given in decided:
            guess.add(given)
        history: dict[str, list[Match]] = {}
        # Tensors that stand alone take what the layers leave.
        detached = (single for layer in (*self._in_turn, *self._deferred) for single in layer.detached.values())
        for target in (*self._in_turn, *self._deferred, *detached):
            earlier = history.setdefault(target.series, [])
            if guess.is_free(target):
                guess.add(self._repeat(target, earlier, guess) or self.ranked(target, guess, reusing=True)[0])
            if match := guess.of.get(target):
                earlier.append(match)
                if not match.special:
                    guess.styles[match.class_key] = match
        return guess

    def ranked(self, target: Layer, guess: Guess, *, reusing: bool = False) -> list[Match]:
        """The target's options, the likeliest first. Unless `reusing`, it is no matter who has their layers now."""
        anchor = self._anchor(target, guess)
        reuse = _REUSE if target.rank > 1 or not target.is_loose else 3 * _REUSE
        costs = {}
        for match in self.candidates.options(target):
            if not reusing or all(map(guess.is_free, match.targets)):
                taken = not match.wiring.window and not all(map(guess.is_free, match.sources))
                is_theft = target.is_loose and any(map(guess.is_in_a_layer, match.sources))
                costs[match] = self._cost(match, anchor, guess) + (reuse * taken if reusing else 3 * is_theft)
        ranked = sorted(costs, key=costs.__getitem__)
        return [guess.styled(match) for match in (ranked[:1] if reusing else ranked)]

    def _cost(self, match: Match, anchor: Match | None, guess: Guess) -> float:
        cost = implausibility(match) - 3 * likeness(match)
        if not match.sources:
            return cost
        source, target = match.sources[0], match.first
        is_named = target in self._by_names and self._by_names[target].sources == match.sources
        if is_named and source.call is None and self._slices_in_call[target.call, target.main.weight.name] > 1:
            return cost - 1.5  # Libraries stack experts as they load them, so no call seems to use the file's.
        cost -= 1.5 * (is_named and not _has_turn(target))
        if source.taken_from and guess.is_free(source.taken_from):
            cost += 2  # The rest of its layer is left over.
        elif source.taken_from:
            # Its weight went to a layer that has no place for it, so that layer's module probably does.
            cost += -2 if guess.holders[source.taken_from.main].first.is_within(target) else 0.5
        return cost + self._remoteness(source, target, anchor)

    def _remoteness(self, source: Layer, target: Layer, anchor: Match | None) -> float:
        """How far the source is from where the target's twin should be."""
        cost = 4.0 * (source.call is None and target.call is not None)
        if target.call is None or (target.is_loose and target.call.parent is None):
            # The outermost code may use it anywhere, so only its place among its repeats says where.
            sources, targets = self._series
            is_repeated = targets.length(target) > 1
            depth = sources.index(source) * targets.length(target) // sources.length(source)
            cost += 1.5 if is_repeated != (sources.length(source) > 1) else 3 * (depth != targets.index(target))
            if is_repeated or target.call is None:
                return cost
        neighbours = anchor.sources if anchor else ()
        if source.call is None or (target.is_loose and any(source.call is layer.call for layer in neighbours)):
            return cost
        step = source.position - max((layer.position for layer in neighbours), default=-1)
        return cost + 0.5 * math.log2(1 + abs(step - 0.75))

    def _anchor(self, target: Layer, guess: Guess) -> Match | None:
        """The match of the layer that runs just before it or, if it has no turn of its own, just after."""
        if target.taken_from or _has_turn(target):
            neighbour = target.taken_from or self._previous.get(target)
        else:
            place = bisect_left(self._starts, target.call.index if target.call else 0)
            neighbour = next(iter(self._in_turn[place : place + 1]), None)
        while neighbour in self._previous and _is_unseen(guess.of.get(neighbour)):
            neighbour = self._previous[neighbour]
        return guess.of.get(neighbour) if neighbour else None

    def _repeat(self, target: Layer, earlier: Sequence[Match], guess: Guess) -> Match | None:
        """The match of this layer in the block before, moved on by one block."""
        sources, targets = self._series
        for period in range(1, min(len(earlier), 8) + 1):
            model = earlier[-period]
            lengths = [sources.length(layer) for layer in model.sources]
            if period < max((targets.length(target) // length for length in lengths), default=1):
                continue  # The series holds several layers of each block.
            for match in self._successors(model, target, guess):
                if not match.sources or (match.fits and all(map(guess.is_free, match.sources))):
                    return match.arranged_like(model.arrangement) if not model.special else match
            return None
        return None

    def _successors(self, model: Match, target: Layer, guess: Guess) -> Iterator[Match]:
        sources, targets = self._series
        old = next(layer for layer in model.targets if layer.series == target.series)
        step = targets.index(target) - targets.index(old)
        moved = targets.after(model.targets, step)
        if moved and all(map(guess.is_free, moved)):
            stride = sources.length(model.sources[0]) * step // targets.length(target) if model.sources else 1
            for distance in dict.fromkeys((max(stride, 1), 1, 2, 3, 4)):
                if (later := sources.after(model.sources, distance)) is not None:
                    yield replace(model, sources=later, targets=moved, layout=model.layout if model.special else 0)


class _Series:
    """The repeats of each layer, in order."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        self._members: dict[str, list[Layer]] = {}
        self._indices: dict[Layer, int] = {}
        for layer in layers:
            for member in (layer, *layer.detached.values()):
                self._indices[member] = len(self._members.setdefault(member.series, []))
                self._members[member.series].append(member)

    def length(self, layer: Layer) -> int:
        return len(self._members[layer.series])

    def index(self, layer: Layer) -> int:
        return self._indices[layer]

    def after(self, layers: Sequence[Layer], distance: int) -> tuple[Layer, ...] | None:
        if not all(0 <= self.index(layer) + distance < self.length(layer) for layer in layers):
            return None
        return tuple(self._members[layer.series][self.index(layer) + distance] for layer in layers)


def _is_unseen(match: Match | None) -> bool:
    """Whether its sources have no place in the reference's run."""
    return match is not None and bool(match.sources) and match.sources[0].call is None


def _has_turn(layer: Layer) -> bool:
    """Whether we know when it is used. A raw matrix is used soon after its module begins; a raw vector, any time."""
    if layer.call is None or layer.taken_from:
        return False
    return not layer.is_loose or bool(layer.cell) or (layer.rank > 1 and layer.call.parent is not None)
