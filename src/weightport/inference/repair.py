"""The local search for weights that make one mark agree with the reference."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, permutations, zip_longest

from weightport.inference.catalog import feed
from weightport.inference.guessing import Guess
from weightport.inference.layers import Layer
from weightport.inference.marks import EXACT, Mark, Reading
from weightport.inference.matches import Match
from weightport.inference.trials import Trial, Trials
from weightport.inference.variations import Sizes, relaid, reordered, shifted

Move = Sequence[Match]
"""Matches to make at once."""

LOOKAHEAD = 4
"""Marks past a fault that count too, since the fault's own may have no twin in the reference."""
_LOOKBACK = 24
_LEAST_GAIN = 0.03
_MOST_SUSPECTS = 8
_MOST_RIVALS = 6
_MOST_TRIALS = 500


@dataclass(frozen=True)
class Fault:
    index: int
    """Of the mark that is off."""
    noise: float
    """The error that the marks before it have."""
    tolerance: float


class Repair:
    def __init__(self, trials: Trials, sizes: Sizes, reading: Reading, fault: Fault) -> None:
        self._trials, self._sizes, self._fault = trials, sizes, fault
        self._mark = trials.marks[fault.index]
        self._passed = trials.marks[: fault.index + 1]
        self._position = max((layer.position for mark in self._passed for layer in mark.layers), default=-1)
        self._window = range(max(fault.index - _LOOKBACK, 0), min(fault.index + LOOKAHEAD + 1, len(trials.marks)))
        self._best = trials.scored(reading, self._window)
        self._tried: set[tuple[Match, ...]] = set()

    def best(self) -> Reading:
        """Take the best of each batch of moves. Rarer kinds are tried only once the usual ones gain nothing."""
        if stray := self._best.reading.stray(self._mark):
            self._best = self._trials.attempt(
                self._guess.changed([self._guess.styled(stray)], self._position), self._window
            )
            if self._best.reading.error(self._mark) <= self._fault.tolerance:
                return self._best.reading
        while not self._is_solved(self._best):
            suspects = self._suspects()
            if not any(self._improve(batches) for batches in (self._usual(suspects), self._rare(suspects))):
                break
        return self._best.reading

    @property
    def _guess(self) -> Guess:
        return self._best.reading.guess

    def _is_solved(self, trial: Trial) -> bool:
        noise = self._fault.noise
        goal = max(EXACT, 2 * noise if noise < 5 * EXACT else 0)
        return trial.reading.error(self._mark) <= goal

    def _improve(self, batches: Iterable[Iterable[Move]]) -> bool:
        before = self._best
        for batch in batches:
            guess, score = self._guess, self._best.score - _LEAST_GAIN
            for trial in self._try(guess, batch):
                if trial.score < score:
                    self._best, score = trial, trial.score
                    if self._is_solved(trial) or self._is_leap(trial, before):
                        return True
        return self._best is not before

    def _is_leap(self, trial: Trial, before: Trial) -> bool:
        """Whether it is so much better that the rest of its batch can wait."""
        error = trial.reading.error(self._mark)
        return error <= self._fault.tolerance and 4 * error < before.reading.error(self._mark)

    def _try(self, guess: Guess, moves: Iterable[Move]) -> Iterator[Trial]:
        for move in moves:
            is_new = any(guess.of[match.first].links != match.links for match in move if match.special or match.fits)
            if is_new and all(match.special or match.fits for match in move) and len(self._tried) < _MOST_TRIALS:
                decided = tuple(guess.changed(move, self._position))
                if decided not in self._tried:
                    self._tried.add(decided)
                    yield self._trials.attempt(decided, self._window)

    def _suspects(self) -> list[Layer]:
        """The layers that could be at fault, the likeliest first."""
        reading, mark = self._best.reading, self._mark
        marks = {
            (layer, other.side): other for other in self._trials.marks[: self._window.stop] for layer in other.layers
        }

        def is_good(layer: Layer, side: str) -> bool:
            return (layer, side) in marks and reading.error(marks[layer, side]) <= self._fault.tolerance

        if mark.side == "output" and is_good(mark.layers[0], "input") and self._guess.of[mark.layers[0]].is_complete:
            return list(mark.layers)
        suspects: dict[str, Layer] = {}
        for layer in self._by_nearness():
            is_sure = is_good(layer, "input") and is_good(layer, "output") and not self._is_ambiguous(layer)
            if not is_sure and len(suspects) < _MOST_SUSPECTS * (1 + layer.is_loose):
                suspects.setdefault(layer.series, layer)
        return list(suspects.values())

    def _by_nearness(self) -> list[Layer]:
        """The layers that have run, the latest first; of one call's loose layers, the first."""
        begun = self._mark.needs or 1 << 62
        layers = [layer for layer in self._guess.of if layer.call and layer.call.index < begun]
        ended = {layer: place for place, mark in enumerate(self._passed) for layer in mark.layers}
        own = self._mark.layers if self._mark.side == "input" else ()
        now = len(self._passed) - 2.5
        return sorted(
            layers,
            key=lambda layer: (-(now - 1 if layer in own else ended.get(layer.home or layer, now)), layer.position),
        )

    def _is_ambiguous(self, layer: Layer) -> bool:
        match = self._guess.of[layer]
        return match.is_fused or not match.sources or self._trials.guesser.catalog.is_ambiguous(match.sources[0])

    def _usual(self, suspects: Sequence[Layer]) -> Iterator[Iterable[Move]]:
        for layer in suspects:
            if match := self._guess.of.get(layer):
                others = chain(reordered(match), islice(relaid(match), _MOST_RIVALS * 4), self._rivals(layer, suspects))
                yield ([other] for other in others)

    def _rivals(self, layer: Layer, suspects: Sequence[Layer]) -> Iterator[Match]:
        """The likeliest other sources, leaving out those that innocent layers have."""
        guess, own = self._guess, self._guess.of[layer]
        mark = next((mark for mark in self._passed if mark.side == "input" and layer in mark.layers), None)
        is_fed = mark is not None and self._best.reading.error(mark) <= self._fault.tolerance
        feeds = {feed(source) for source in own.sources}

        def is_possible(match: Match) -> bool:
            holders = [guess.holders.get(other.lead) for other in (*match.sources, *match.targets)]
            is_taken = any(
                held
                and held.first.position <= self._position
                and not held.first.is_loose
                and not set(held.targets) & set(suspects)
                for held in holders
            )
            reads_same = all(source.is_loose or feed(source) in feeds for source in match.sources)
            return (
                (not is_taken or bool(match.wiring.window))
                and (reads_same or not is_fed)
                and (match.sources, match.targets, match.wiring.window) != (own.sources, own.targets, own.wiring.window)
            )

        ranked = self._trials.guesser.ranked(layer, guess)
        yield from islice((match for match in ranked if match.sources and is_possible(match)), _MOST_RIVALS)
        yield from (match for match in ranked if not match.sources and layer.is_loose)

    def _rare(self, suspects: Sequence[Layer]) -> Iterator[Iterable[Move]]:
        matches = list(dict.fromkeys(self._guess.of[layer] for layer in suspects if layer in self._guess.of))
        is_off = self._best.reading.error(self._mark) > self._fault.tolerance
        is_own = self._mark.side == "output" and not self._mark.layers[0].is_loose
        ambiguous = [match for match in matches if self._is_ambiguous(match.first) or match.first.is_loose]
        # Only a layer's own output shows that its gain is shifted or its inputs are flattened in another order.
        local = [match for match in matches if match.first.is_loose or match.first in self._mark.layers]
        kinds: list[Iterable[Move]] = [] if is_own else [self._sizes.rotated(sorted(ambiguous, key=_place))]
        if is_off:
            kinds += [([other] for other in self._sizes.interleaved(match)) for match in ambiguous]
            kinds += [([other] for other in chain(shifted(match), self._sizes.reflattened(match))) for match in local]
            kinds.append(_reshuffled([match for match in matches if not match.is_fused and match.sources]))
        yield (move for moves in zip_longest(*kinds) for move in moves if move)


def _place(match: Match) -> int:
    return match.first.position


def _reshuffled(matches: Sequence[Match]) -> Iterator[Move]:
    """Every way to deal out matrices of one shape, for when nothing shows until several are right at once."""
    alike: dict[object, list[Match]] = {}
    for match in matches:
        if match.first.rank > 1 and (match.first.is_loose or match.sources[0].is_loose):
            alike.setdefault((match.first.size, match.sources[0].shape), []).append(match)
    for group in (group[:4] for group in alike.values() if len(group) > 1):
        for sources in permutations(match.sources for match in group):
            for layout in (0, 1):
                yield [replace(match, sources=own, layout=layout) for match, own in zip(group, sources, strict=True)]
