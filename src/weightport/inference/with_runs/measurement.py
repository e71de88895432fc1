"""How far a trial run is from the reference's at each probe."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np

from weightport.comparison.arrays.layouts import Alignment, align, sample_positions
from weightport.comparison.arrays.numerics import UNRELATED, double, is_float, relative_error
from weightport.inference.layers.layer import Layer
from weightport.inference.layers.naming import unnumbered
from weightport.inference.matches.candidates import Candidates
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match
from weightport.inference.with_runs.probes import Probe, calls_by_turn
from weightport.tracing.traces import Call, Trace

EXACT = 2e-5
"""Rounding in float32 explains errors up to here."""
_NEAR = 0.15
"""An activation this near to another is that one, give or take an earlier fault."""
_SAMPLES = 8192


class Measurement:
    """One trial run, laid against the reference. Errors are worked out when first asked for."""

    def __init__(self, guess: Guess, trial: Trace, reference: Trace, candidates: Candidates) -> None:
        self.guess, self.trial = guess, trial
        self._reference, self._candidates = reference, candidates
        self._errors: dict[Probe, float] = {}
        self._corrections: dict[Probe, Match] = {}

    def error(self, probe: Probe) -> float:
        if probe not in self._errors:
            measure = {"input": self._input_error, "output": self._output_error, "result": self._result_error}
            self._errors[probe] = measure[probe.side](probe)
        return self._errors[probe]

    def has_twin(self, probe: Probe) -> bool:
        """Whether the reference should have the same activation if the guess is right."""
        if probe.side == "result":
            return bool(self.trial.outputs)
        if not self.arrays(probe):
            return False
        match = self.guess.of[probe.layers[0]]
        if probe.layers[0].is_loose or not match.sources:
            return True
        if any(source.is_loose or not source.call for source in match.sources):
            return False
        return probe.side == "input" or (match.is_complete and all(map(_shows_bias, (*match.sources, *match.targets))))

    def correction(self, probe: Probe) -> Match | None:
        """A better match for the layer, if its input is another source layer's or has its features in another order."""
        self.error(probe)
        return self._corrections.get(probe)

    def arrays(self, probe: Probe) -> list[np.ndarray]:
        call = self._call(probe)
        found = list((call.inputs if probe.side == "input" else call.outputs).values()) if call else []
        return found[:1]

    def _call(self, probe: Probe) -> Call | None:
        if probe.call is None:
            return None
        if call := self._by_turn.get((probe.call.path, probe.call.method, probe.turn)):
            return call
        # A short run does not tell apart the layers of a list that the model stacks and scans.
        calls = self.trial.calls[probe.call.index : probe.call.index + 1]
        return next((call for call in calls if unnumbered(call.path) == unnumbered(probe.call.path)), None)

    @cached_property
    def _by_turn(self) -> dict[tuple[str, str, int], Call]:
        return calls_by_turn(self.trial)

    def _result_error(self, probe: Probe) -> float:
        errors = [nearest(output, self._reference.outputs.values()) for output in self.trial.outputs.values()]
        return max((error for error in errors if error < UNRELATED), default=UNRELATED)

    def _input_error(self, probe: Probe) -> float:
        layer = probe.layers[0]
        match = self.guess.of[layer]
        for array in self.arrays(probe):
            alignment = closest(array, _inputs(match.sources))
            error = distance(alignment)
            is_unseen_stack = len(probe.layers) > 1 and not any(source.call for source in match.sources)
            if error > EXACT and not is_unseen_stack:
                options = [option for option in self._candidates.options(layer) if self._is_open(option, layer)]
                pool = {id(other): other for option in options for other in _inputs(option.sources)}
                best = closest(array, (other for other in pool.values() if other.size == array.size))
                fed = [option for option in options if best and all(_reads(one, best) for one in option.sources)]
                if fed and distance(best) < min(error / 4, _NEAR):
                    match, alignment = self.guess.styled(fed[0]), best
                error = min(error, distance(best))
            if alignment and error < _NEAR and layer.rank == 1 and len(match.sources) == 1:
                match = match.rewired(pairs=alignment.layout.pairs)  # A gain is reordered as its input is.
            if match != self.guess.of[layer] and match.fits:
                self._corrections[probe] = match
            return error
        return UNRELATED

    def _is_open(self, option: Match, layer: Layer) -> bool:
        """Whether no layer that runs earlier has the option's sources."""
        holders = filter(None, (self.guess.holders.get(source.main) for source in option.sources))
        earlier = [held for held in holders if held.first.position < layer.position and not held.first.is_loose]
        return bool(option.sources) and all(layer in held.targets for held in earlier)

    def _output_error(self, probe: Probe) -> float:
        first, own_call = probe.layers[0], self._call(probe)
        match = self.guess.of[first]
        if match.reorders_outputs and first.rank > 1 and not first.is_loose and own_call and own_call.inputs:
            # No twin has its outputs in this order. They are as right as its input, and what follows judges the order.
            return nearest(next(iter(own_call.inputs.values())), _inputs(match.sources))
        sources = [source for layer in probe.layers for source in self.guess.of[layer].sources]
        calls = list(dict.fromkeys(source.folded_norm or source.call for source in sources if source.call))
        for array in self.arrays(probe):
            errors = [nearest(array, list(call.outputs.values())[:1]) for call in calls]
            own = UNRELATED if probe.layers[0].is_loose or not errors else sum(errors) / len(errors)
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


def _inputs(layers: Iterable[Layer]) -> Iterator[np.ndarray]:
    return (array for layer in layers if layer.call for array in layer.call.inputs.values())


def _reads(layer: Layer, alignment: Alignment) -> bool:
    return any(array is alignment.source for array in _inputs([layer]))


def _shows_bias(layer: Layer) -> bool:
    """A bare product is recorded before its bias is added."""
    return layer.call is None or layer.call.type != "product" or len(layer.call.weights) == len(layer.parts)
