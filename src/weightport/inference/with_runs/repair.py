"""The local search for weights that make one probe agree with the reference."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from weightport.inference.layers.layer import Layer
from weightport.inference.matches.candidates import input_key
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match
from weightport.inference.matches.variations import other_gates, other_layouts, other_orders
from weightport.inference.with_runs.measurement import EXACT, Measurement
from weightport.inference.with_runs.moves import (
    Move,
    as_norm,
    cells_reshuffled,
    halves_swapped,
    in_turn,
    mirrored,
    reshuffled,
    shifted,
)
from weightport.inference.with_runs.trials import Trial, Trials

LOOKAHEAD = 4
"""Probes past a fault that count too, since the fault's own may have no twin in the reference."""
_LOOKBACK = 24
_LEAST_GAIN = 0.03
_LEAST_GAIN_IN_NOISE = 0.3
_GROSS = 0.15
"""A wrong layout, gain or interleaving puts a probe at least this far off."""
_MOST_SUSPECTS = 8
_MOST_RIVALS = 6
_MOST_LAYOUTS = 24
_MOST_TRIALS = 300


@dataclass(frozen=True)
class Fault:
    index: int
    """Of the probe that is off."""
    noise: float
    """The error that the probes before it have."""
    tolerance: float
    cleared: frozenset[str]
    """The series of the layers that earlier repairs have varied in vain."""


class Repair:
    def __init__(self, trials: Trials, measurement: Measurement, fault: Fault) -> None:
        self._trials, self._sizes, self._fault = trials, trials.sizes, fault
        self._probe, self._passed = trials.probes[fault.index], trials.probes[: fault.index + 1]
        self._position = max((layer.position for probe in self._passed for layer in probe.layers), default=-1)
        self._window = range(max(fault.index - _LOOKBACK, 0), min(fault.index + LOOKAHEAD + 1, len(trials.probes)))
        self._best = trials.scored(measurement, self._window)
        self._tried: set[tuple[Match, ...]] = set()
        self.varied: set[str] = set()
        """The series of the layers that were suspected."""

    def best(self) -> Measurement:
        """Take the best of each batch of moves. Rarer kinds are tried only once the usual ones gain nothing."""
        if correction := self._best.measurement.correction(self._probe):
            decided = self._guess.changed([correction], self._position)
            self._best = self._trials.attempt(decided, self._window)
            if self._error(self._best) <= self._fault.tolerance:
                return self._best.measurement
        while not self._is_solved(self._best):
            suspects = self._suspects()
            self.varied.update(layer.series for layer in suspects if self._has_run(layer))
            if not (self._improve(self._usual(suspects)) or self._improve([self._rare(suspects)])):
                break
        return self._best.measurement

    @property
    def _guess(self) -> Guess:
        return self._best.measurement.guess

    def _error(self, trial: Trial) -> float:
        return trial.measurement.error(self._probe)

    def _is_solved(self, trial: Trial) -> bool:
        """In a noisy run, a wrong choice can look as good as the right one until the two are compared."""
        return self._error(trial) <= max(EXACT, min(2 * self._fault.noise, 5 * EXACT))

    def _improve(self, batches: Iterable[Iterable[Move]]) -> bool:
        before = self._best
        least_gain = _LEAST_GAIN if self._error(before) > self._fault.tolerance else _LEAST_GAIN_IN_NOISE
        for batch in batches:
            for trial in self._try(self._guess, batch):
                if trial.score < min(self._best.score, before.score - least_gain):
                    self._best = trial
                    if self._is_solved(trial) or 8 * self._error(trial) < self._error(before):
                        return True
        return self._best is not before

    def _try(self, guess: Guess, moves: Iterable[Move]) -> Iterator[Trial]:
        for move in moves:
            if all(match.special or match.fits for match in move) and len(self._tried) < _MOST_TRIALS:
                decided = tuple(guess.changed(move, self._position))
                if decided not in self._tried and any(guess.of[match.first].links != match.links for match in move):
                    self._tried.add(decided)
                    yield self._trials.attempt(decided, self._window)

    def _is_good(self, layer: Layer, side: str) -> bool:
        index = self._trials.indices.get((layer, side), self._window.stop)
        return (
            index < self._window.stop
            and self._best.measurement.error(self._trials.probes[index]) <= self._fault.tolerance
        )

    def _has_run(self, layer: Layer) -> bool:
        return self._probe.side != "input" or (layer.taken_from or layer) not in self._probe.layers

    def _suspects(self) -> list[Layer]:
        """The layers that could be at fault, the likeliest first."""
        own = self._probe.layers
        if self._probe.side == "output" and self._is_good(own[0], "input"):
            return [layer for layer in (*own, *own[0].detached.values()) if layer in self._guess.of]
        firsts: dict[str, Layer] = {}
        for layer in self._by_nearness():
            is_sure = self._is_good(layer, "output") and not self._is_ambiguous(self._guess.of[layer])
            if not is_sure and (self._has_run(layer) or self._error(self._best) > _GROSS):
                firsts.setdefault(layer.series, layer)
        whole = [layer for layer in firsts.values() if not layer.is_loose][:_MOST_SUSPECTS]
        loose = [layer for layer in firsts.values() if layer.is_loose][: 2 * _MOST_SUSPECTS]
        suspects = sorted((*whole, *loose), key=lambda layer: (not self._has_run(layer), layer.rank < 2))
        return [layer for layer in suspects if layer.series not in self._fault.cleared]

    def _by_nearness(self) -> list[Layer]:
        """The layers that have begun to run, the latest first."""
        now, begun = self._fault.index, self._probe.needs

        def age(layer: Layer) -> float:
            ended = self._trials.indices.get((layer.taken_from or layer, "output"), now + 1)
            # A loose tensor may have been used at any time since its module began. The probe's own layer has not run.
            return now - ended if ended <= now else 1.5 if layer.is_loose else _LOOKBACK / 2

        layers = [layer for layer in self._guess.of if not (layer.call and begun) or layer.call.index < begun]
        return sorted(layers, key=lambda layer: (age(layer), layer.position))

    def _is_ambiguous(self, match: Match) -> bool:
        is_plain = len(match.sources) == len(match.targets) and not match.first.is_loose and match.is_complete
        return not is_plain or self._trials.guesser.candidates.is_ambiguous(match.sources[0])

    def _usual(self, suspects: Sequence[Layer]) -> Iterator[Iterable[Move]]:
        """A batch of other sources, orders and layouts for each suspect."""
        yield self._raw_norms([layer for layer in suspects if layer.is_loose and layer.rank == 1])
        for layer in suspects:
            if match := self._guess.of.get(layer):
                biases = mirrored(layer, suspects, self._guess)
                layouts = () if self._is_good(layer, "output") else islice(other_layouts(match), _MOST_LAYOUTS)
                yield ([other] for other in chain(other_orders(match), layouts, biases, self._rivals(layer, suspects)))

    def _raw_norms(self, vectors: Sequence[Layer]) -> Iterator[Move]:
        """For the likeliest norm that no layer of the target has taken."""
        options = self._trials.guesser.ranked(vectors[0], self._guess)[:_MOST_RIVALS] if len(vectors) > 1 else ()
        sources = (source.taken_from or source for option in options for source in option.sources)
        norms = [source for source in sources if source.rank == 1 and "bias" in source.detached]
        for norm in [norm for norm in norms if not self._guess.is_in_a_layer(norm)][:1]:
            yield from as_norm(norm, vectors)

    def _rivals(self, layer: Layer, suspects: Sequence[Layer]) -> Iterator[Match]:
        """The likeliest other sources, leaving out those that innocent layers have and those with other inputs."""
        guess, own = self._guess, self._guess.of[layer]
        input_keys = {input_key(source) for source in own.sources} if self._is_good(layer, "input") else None
        accused = {other.series for other in suspects}

        def is_available(other: Layer) -> bool:
            holder = guess.holders.get(other.main)
            if holder is None or holder.first.position > self._position or holder.first.is_loose:
                return True
            return holder is own or (holder.first.series in accused and holder.first.series != layer.series)

        def is_possible(match: Match) -> bool:
            is_own = {*match.sources, *match.targets} == {*own.sources, *own.targets}
            if match.wiring.window:
                return match.wiring.window != own.wiring.window or not is_own
            inputs = {input_key(source) for source in match.sources if not source.is_loose}
            reads_same = input_keys is None or inputs <= input_keys
            return reads_same and not is_own and all(map(is_available, (*match.sources, *match.targets)))

        count = _MOST_RIVALS * (2 if layer.is_loose and layer.rank > 1 else 1)
        ranked = self._trials.guesser.ranked(layer, guess)
        for match in islice((match for match in ranked if match.sources and is_possible(match)), count):
            yield match
            if len(match.targets) == 2 and match.sources == own.sources:
                yield from other_orders(match)  # One piece may be in its right place already.
        yield from (match for match in ranked if not match.sources and layer.is_loose)

    def _rare(self, suspects: Sequence[Layer]) -> Iterator[Move]:
        """The moves that change what is inside a tensor, or several matches at once."""
        matches = list(dict.fromkeys(self._guess.of[layer] for layer in suspects if layer in self._guess.of))
        cells = [match for match in matches if match.special == "cell"]
        matches = sorted((match for match in matches if not match.special), key=lambda match: match.first.position)
        ambiguous = [match for match in matches if self._is_ambiguous(match)]
        is_own = self._probe.side == "output" and not self._probe.layers[0].is_loose
        kinds: list[Iterable[Move]] = [] if is_own else [self._sizes.rotated(ambiguous)]
        kinds += [cells_reshuffled(cells), *(([other] for other in other_gates(cell)) for cell in cells)]
        if self._error(self._best) > _GROSS:
            may_be_fused = self._trials.guesser.candidates.may_be_fused
            fused = [match for match in ambiguous if match.is_fused or may_be_fused(match.sources[0])]
            unproved = [match for match in matches if not self._is_good(match.first, "output")]
            variants = [*map(self._sizes.interleaved, fused), *map(shifted, unproved)]
            variants += [self._sizes.reflattened(match) for match in unproved if match.first in self._probe.layers]
            kinds += [*(([other] for other in others) for others in variants), reshuffled(matches)]
            kinds.append(halves_swapped(ambiguous))
        return in_turn(kinds)
