"""The points in the target's run at which a guess can be checked, and how far off a trial run is at each."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from weightport.comparison.arrays.layouts import Alignment, align, sample_positions
from weightport.comparison.arrays.numerics import UNRELATED, double, is_float, relative_error
from weightport.inference.catalog import Catalog
from weightport.inference.guessing import Guess
from weightport.inference.layers import Layer
from weightport.inference.matches import Match
from weightport.inference.words import unnumbered
from weightport.tracing.traces import Call, Trace

EXACT = 2e-5
"""Rounding in float32 explains errors up to here."""
_NEAR = 0.15
"""An activation this near to another is that one, give or take an earlier fault."""
_SAMPLES = 8192


@dataclass(frozen=True, eq=False)
class Mark:
    """The input or output of a layer, the output of a module with loose weights, or the result of the run."""

    side: Literal["input", "output", "result"]
    layers: tuple[Layer, ...] = ()
    call: Call | None = None
    turn: int = 0
    """How many calls of the same path and method come before that one."""
    needs: int | None = None
    """How many calls a run must make to get here."""

    @property
    def series(self) -> tuple[str, ...]:
        return (self.side, *(layer.series for layer in self.layers[:1]))


def marks_of(trace: Trace, layers: Sequence[Layer]) -> list[Mark]:
    """In the order in which the run passes them."""
    users: dict[Call, list[Layer]] = {}
    for layer in layers:
        if layer.call:
            users.setdefault(layer.call, []).append(layer)
    ends = {call.index: call.index for call in trace.calls}
    for call in reversed(trace.calls):
        if call.parent is not None:
            ends[call.parent] = max(ends[call.parent], ends[call.index])
    timed = []
    for (_, _, turn), call in _turns(trace).items():
        own = tuple(layer for layer in users.get(call, ()) if not layer.is_loose)
        if own and call.inputs:
            timed.append(((call.index, 0, 0), Mark("input", own, call, turn, call.index + 1)))
        if own or (call in users and call.parent is not None):
            end = ends[call.index]
            timed.append(((end, 1, -call.index), Mark("output", own or tuple(users[call]), call, turn, end + 1)))
    return [mark for _, mark in sorted(timed, key=lambda pair: pair[0])] + [Mark("result")]


class Reading:
    """One trial run, laid against the reference. Errors are worked out when first asked for."""

    def __init__(self, guess: Guess, trial: Trace, reference: Trace, catalog: Catalog) -> None:
        self.guess = guess
        self._trial, self._reference, self._catalog = trial, reference, catalog
        self._errors: dict[Mark, float] = {}
        self._strays: dict[Mark, Match] = {}

    def error(self, mark: Mark) -> float:
        if mark not in self._errors:
            measure = {"input": self._input_error, "output": self._output_error, "result": self._result_error}
            self._errors[mark] = measure[mark.side](mark)
        return self._errors[mark]

    def has_twin(self, mark: Mark) -> bool:
        """Whether the reference should have the same activation if the guess is right."""
        if mark.side == "result":
            return bool(self._trial.outputs)
        if not self.arrays(mark):
            return False
        match = self.guess.of[mark.layers[0]]
        if mark.layers[0].is_loose or not match.sources:
            return True
        if any(source.is_loose or not source.call for source in match.sources):
            return False
        return mark.side == "input" or (match.is_complete and all(map(_shows_bias, (*match.sources, *match.targets))))

    def stray(self, mark: Mark) -> Match | None:
        """A better match for the layer, if its input is another source layer's or has its features in another order."""
        self.error(mark)
        return self._strays.get(mark)

    def arrays(self, mark: Mark) -> list[np.ndarray]:
        call = self._call(mark)
        found = list((call.inputs if mark.side == "input" else call.outputs).values()) if call else []
        return found[:1]

    def _call(self, mark: Mark) -> Call | None:
        if mark.call is None:
            return None
        if call := self._by_turn.get((mark.call.path, mark.call.method, mark.turn)):
            return call
        # A short run does not tell apart the layers of a list that the model stacks and scans.
        calls = self._trial.calls[mark.call.index : mark.call.index + 1]
        return next((call for call in calls if unnumbered(call.path) == unnumbered(mark.call.path)), None)

    @cached_property
    def _by_turn(self) -> dict[tuple[str, str, int], Call]:
        return _turns(self._trial)

    def _result_error(self, mark: Mark) -> float:
        errors = [nearest(output, self._reference.outputs.values()) for output in self._trial.outputs.values()]
        return max((error for error in errors if error < UNRELATED), default=UNRELATED)

    def _input_error(self, mark: Mark) -> float:
        layer = mark.layers[0]
        match = self.guess.of[layer]
        for array in self.arrays(mark):
            alignment = closest(array, _inputs(match.sources))
            error = distance(alignment)
            if error > EXACT:
                options = [option for option in self._catalog.options(layer) if self._is_open(option, layer)]
                pool = {id(other): other for option in options for other in _inputs(option.sources)}
                best = closest(array, (other for other in pool.values() if other.size == array.size))
                fed = [option for option in options if best and all(_reads(one, best) for one in option.sources)]
                if fed and distance(best) < min(error / 4, _NEAR):
                    match, alignment = self.guess.styled(fed[0]), best
                error = min(error, distance(best))
            if alignment and error < _NEAR and layer.rank == 1 and len(match.sources) == 1:
                match = match.rewired(pairs=alignment.layout.pairs)  # A gain is reordered as its input is.
            if match != self.guess.of[layer] and match.fits:
                self._strays[mark] = match
            return error
        return UNRELATED

    def _is_open(self, option: Match, layer: Layer) -> bool:
        """Whether no layer that runs earlier has the option's sources."""
        holders = filter(None, (self.guess.holders.get(source.lead) for source in option.sources))
        earlier = [held for held in holders if held.first.position < layer.position and not held.first.is_loose]
        return bool(option.sources) and all(layer in held.targets for held in earlier)

    def _output_error(self, mark: Mark) -> float:
        sources = [source for layer in mark.layers for source in self.guess.of[layer].sources]
        calls = list(dict.fromkeys(source.call for source in sources if source.call))
        for array in self.arrays(mark):
            errors = [nearest(array, list(call.outputs.values())[:1]) for call in calls]
            own = UNRELATED if mark.layers[0].is_loose or not errors else sum(errors) / len(errors)
            if own <= EXACT:
                return own
            around = (output for call in calls for output in self._around(call) if output.size == array.size)
            return min(own, nearest(array, around))
        return UNRELATED

    def _around(self, call: Call) -> Iterator[np.ndarray]:
        """What the reference makes soon after this call: a layer may include an activation that follows its twin."""
        for later in self._reference.calls[call.index + 1 : call.index + 4]:
            yield from later.inputs.values()
        yield from call.outputs.values()
        while call.parent is not None:
            call = self._reference.calls[call.parent]
            yield from call.outputs.values()


def nearest(array: np.ndarray, others: Iterable[np.ndarray]) -> float:
    return distance(closest(array, others))


def closest(array: np.ndarray, others: Iterable[np.ndarray]) -> Alignment | None:
    """How to lay `array` against the one of `others` that is most like it; either may be part of the other."""
    alike = (other for other in others if is_float(other) == is_float(array))
    found = (align(other, array) if other.size >= array.size else align(array, other) for other in alike)
    return min(filter(None, found), key=lambda alignment: alignment.estimate, default=None)


def distance(alignment: Alignment | None) -> float:
    """From 0 to 1. Unlike the relative error, it keeps falling as an array that is mostly wrong gets less so."""
    if alignment is None:
        return UNRELATED
    positions = sample_positions(alignment.target.size, _SAMPLES)
    first = alignment.source.reshape(-1)[alignment.layout.locate(positions)]
    second = alignment.target.reshape(-1)[positions]
    error = relative_error(first, second)
    if error < 0.01 or not math.isfinite(error) or not is_float(first):
        return min(error, UNRELATED)
    with np.errstate(all="ignore"):
        first, second = double(first), double(second)
        cosine = np.nan_to_num(first @ second / np.sqrt((first @ first) * (second @ second)))
    return (min(error, UNRELATED) + math.sqrt(1 - min(max(cosine, 0), 1) ** 2)) / 2


def _turns(trace: Trace) -> dict[tuple[str, str, int], Call]:
    counts: Counter[tuple[str, str]] = Counter()
    turns = {}
    for call in trace.calls:
        turns[call.path, call.method, counts[call.path, call.method]] = call
        counts[call.path, call.method] += 1
    return turns


def _inputs(layers: Iterable[Layer]) -> Iterator[np.ndarray]:
    return (array for layer in layers if layer.call for array in layer.call.inputs.values())


def _reads(layer: Layer, alignment: Alignment) -> bool:
    return any(array is alignment.source for array in _inputs([layer]))


def _shows_bias(layer: Layer) -> bool:
    """A bare product is recorded before its bias is added."""
    return layer.call is None or layer.call.type != "product" or len(layer.call.weights) == len(layer.parts)
