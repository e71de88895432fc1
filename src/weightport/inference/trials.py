"""Trying a guess: run the target as far as needed, and score how near it comes to the reference."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from weightport.comparison.arrays.numerics import spacing
from weightport.inference.bench import Bench
from weightport.inference.guessing import Guess, Guesser
from weightport.inference.layers import Layer, Part
from weightport.inference.marks import EXACT, Mark, Reading
from weightport.inference.matches import Match
from weightport.tracing import Trace

_COST_OF_ODDNESS = 0.5
"""Among many unusual wirings one is always a little better by luck, so each must earn this much."""
_ROTARY = re.compile("rope|rotary", re.IGNORECASE)


@dataclass(frozen=True)
class Trial:
    reading: Reading
    score: float
    """Lower is better."""


class Trials:
    def __init__(self, bench: Bench, guesser: Guesser, marks: Sequence[Mark], reference: Trace) -> None:
        self.marks, self.guesser = marks, guesser
        self.indices: dict[tuple[Layer, str], int] = {
            (layer, mark.side): index for index, mark in enumerate(marks) for layer in mark.layers
        }
        self._bench, self._reference = bench, reference
        self._is_rotary = any(_ROTARY.search(call.type) for call in reference.calls)
        outputs = [array for mark in marks if mark.call for array in mark.call.outputs.values()]
        coarsest = max((spacing(array.dtype) for array in (*outputs, *reference.outputs.values())), default=0)
        self.floor = max(EXACT, 3 * coarsest)
        """Rounding alone explains errors up to here."""

    def read(self, guess: Guess, reach: int, spoiled: Part | None = None) -> Reading:
        """Run as far as the mark with this index."""
        limit = self.marks[min(reach, len(self.marks) - 1)].needs
        return Reading(guess, self._bench.run(guess.matches, limit, spoiled), self._reference, self.guesser.catalog)

    def attempt(self, decided: Sequence[Match], window: range) -> Trial:
        """Complete these matches and run. A layer that then gets another source layer's input is given its weights."""
        reading = self.read(self.guesser.complete(decided), window[-1])
        for index in window:
            if stray := reading.stray(self.marks[index]):
                decided = reading.guess.changed([stray], stray.first.position)
                reading = self.read(self.guesser.complete(decided), window[-1])
        return self.scored(reading, window)

    def scored(self, reading: Reading, window: range) -> Trial:
        errors = sum(math.log(max(reading.error(self.marks[index]), EXACT)) for index in window)
        oddities = {match.first.series: self._oddness(match) for match in reversed(reading.guess.matches)}
        return Trial(reading, errors + _COST_OF_ODDNESS * sum(oddities.values()))

    def _oddness(self, match: Match) -> float:
        return match.oddness - 0.95 * (self._is_rotary and bool(match.wiring.pairs))
