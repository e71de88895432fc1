"""Trying a guess: run the target as far as needed, and score how near it comes to the reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from weightport.comparison.arrays.numerics import spacing
from weightport.inference.layers.layer import Layer, Part
from weightport.inference.matches.guess import Guess
from weightport.inference.matches.match import Match
from weightport.inference.with_runs.guesser import Guesser
from weightport.inference.with_runs.measurement import EXACT, Measurement
from weightport.inference.with_runs.moves import HeadSizes
from weightport.inference.with_runs.probes import Probe
from weightport.inference.with_runs.runner import Runner
from weightport.tracing import Trace

_COST_OF_ODDNESS = 0.5
"""Among many unusual wirings one is always a little better by luck, so each must earn this much."""


@dataclass(frozen=True)
class Trial:
    measurement: Measurement
    score: float
    """Lower is better."""


class Trials:
    def __init__(
        self, runner: Runner, guesser: Guesser, probes: Sequence[Probe], reference: Trace, sizes: HeadSizes
    ) -> None:
        self.probes, self.guesser, self.sizes = probes, guesser, sizes
        self.indices: dict[tuple[Layer, str], int] = {
            (layer, probe.side): index for index, probe in enumerate(probes) for layer in probe.layers
        }
        self._runner, self._reference = runner, reference
        outputs = [array for probe in probes if probe.call for array in probe.call.outputs.values()]
        coarsest = max((spacing(array.dtype) for array in (*outputs, *reference.outputs.values())), default=0)
        self.floor = max(EXACT, 3 * coarsest)
        """Rounding alone explains errors up to here."""

    def read(self, guess: Guess, reach: int, disturbed: Part | None = None) -> Measurement:
        """Run as far as the probe with this index."""
        limit = self.probes[min(reach, len(self.probes) - 1)].needs
        return Measurement(
            guess, self._runner.run(guess.matches, limit, disturbed), self._reference, self.guesser.candidates
        )

    def attempt(self, decided: Sequence[Match], window: range) -> Trial:
        """Complete these matches and run. A layer that then gets another source layer's input is given its weights."""
        measurement = self.read(self.guesser.complete(decided), window[-1])
        for index in window:
            if correction := measurement.correction(self.probes[index]):
                decided = measurement.guess.changed([correction], correction.first.position)
                measurement = self.read(self.guesser.complete(decided), window[-1])
        return self.scored(measurement, window)

    def scored(self, measurement: Measurement, window: range) -> Trial:
        errors = sum(math.log(max(measurement.error(self.probes[index]), EXACT)) for index in window)
        oddities = {match.first.series: self._oddness(match) for match in reversed(measurement.guess.matches)}
        return Trial(measurement, errors + _COST_OF_ODDNESS * sum(oddities.values()))

    def _oddness(self, match: Match) -> float:
        calls = [layer.call for layer in (*match.sources, *match.targets)]
        breaks_convention = bool(match.layout) and all(call and call.kind and call.type != "product" for call in calls)
        return match.oddness + breaks_convention - 0.95 * bool(self.sizes.rotary and match.wiring.pairs)
