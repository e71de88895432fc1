"""Guess, run, and repair the first thing that is off, until the whole run agrees with the reference's.

A repair's trial runs stop just past the fault, and what it finds in one block becomes the guess for the blocks after
it. So the work grows linearly with depth.
"""

from __future__ import annotations

from collections import Counter

from weightport.inference.with_runs.measurement import EXACT, Measurement
from weightport.inference.with_runs.repair import LOOKAHEAD, Fault, Repair
from weightport.inference.with_runs.trials import Trials

_FIRST_REACH = 24
_GROWTH = 16
"""While nothing needs repair, each run goes this many times further than the last."""
_JUMP = 5
"""A right layer multiplies the error that reaches it by no more than this."""
_TOO_FAR = 0.25
"""However noisy the run, a probe that is this far off is wrong."""
_CHANCE = 0.9
"""Activations that have nothing to do with each other come this near."""
_MOST_FAILURES = 6
"""After so many repairs in a row have failed, the port's code is wrong and activations have no more to tell."""


class Search:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._probes = trials, trials.probes
        self._errors: list[float] = []
        self._examined: set[tuple[str, ...]] = set()
        self._hopeless: dict[tuple[str, ...], float] = {}
        self._vain_attempts: Counter[str] = Counter()
        self._failures = 0

    def solve(self) -> Measurement:
        """The best guess, on a whole run."""
        trials, last = self._trials, len(self._probes) - 1
        measurement, reach = trials.read(trials.guesser.complete(()), _FIRST_REACH), _FIRST_REACH
        repaired_at = -1
        for index, probe in enumerate(self._probes):
            if reach < min(index + LOOKAHEAD, last):
                reach = index + _FIRST_REACH if reach == repaired_at + LOOKAHEAD else _GROWTH * reach
                measurement = trials.read(measurement.guess, reach)
            if self._needs_repair(measurement, index):
                repaired = self._repaired(measurement, index)
                if repaired is not measurement:
                    measurement, reach, repaired_at = repaired, index + LOOKAHEAD, index
            elif measurement.has_twin(probe) and measurement.error(probe) <= self._tolerance:
                self._errors.append(measurement.error(probe))
                self._failures = 0
            self._examined.add(probe.series)
        return measurement

    @property
    def _noise(self) -> float:
        """The error that recent probes had, and that no other weights would lessen."""
        return max((error for error in self._errors[-8:] if error < _TOO_FAR), default=0.0)

    @property
    def _tolerance(self) -> float:
        return max(self._trials.floor, min(_JUMP * self._noise, _TOO_FAR))

    def _needs_repair(self, measurement: Measurement, index: int) -> bool:
        probe = self._probes[index]
        if measurement.correction(probe):
            return True
        error = measurement.error(probe)
        if not measurement.has_twin(probe) or error <= EXACT or self._failures >= _MOST_FAILURES:
            return False
        if error <= self._tolerance:
            # Noise can hide a wrong choice, so the alternatives are tried once anyway.
            return error > _JUMP * EXACT and probe.side != "output" and probe.series not in self._examined
        return error > _JUMP * self._hopeless.get(probe.series, 0.0) and not self._is_explained(measurement, index)

    def _is_explained(self, measurement: Measurement, index: int) -> bool:
        """Whether a probe that is off merely has no twin, or passes on an error that it was given."""
        probe = self._probes[index]
        if probe.side == "input":
            after = self._probes[index + 1]
            return after.call is probe.call and measurement.error(after) <= self._tolerance
        before = self._probes[index - 1]
        is_inherited = before.call is probe.call and measurement.error(probe) < min(2 * measurement.error(before), 0.9)
        return probe.side == "output" and is_inherited

    def _repaired(self, measurement: Measurement, index: int) -> Measurement:
        probe = self._probes[index]
        before = measurement.error(probe)
        # A layer that was varied in vain gets a second chance only where the error leaps.
        chances = 2 if before > self._tolerance and not self._failures else 1
        cleared = frozenset(series for series, count in self._vain_attempts.items() if count >= chances)
        repair = Repair(self._trials, measurement, Fault(index, self._noise, self._tolerance, cleared))
        best = repair.best()
        repaired = best if self._is_progress(measurement, best, index) else measurement
        error = repaired.error(probe)
        if error > _JUMP * EXACT:
            self._vain_attempts.update(repair.varied)
        if error > self._tolerance:
            self._hopeless[probe.series] = error
        self._failures = self._failures + 1 if error > self._tolerance else 0
        self._errors.append(error)
        return repaired

    def _is_progress(self, measurement: Measurement, best: Measurement, index: int) -> bool:
        probe, ahead = self._probes[index], self._probes[min(index + LOOKAHEAD, len(self._probes) - 1)]
        if probe.series in self._examined and not measurement.correction(probe):
            # A small gain is no reason for a block to differ from those before it.
            return _JUMP * best.error(probe) <= measurement.error(probe)
        return min(best.error(probe), measurement.error(probe)) <= _CHANCE or best.error(ahead) <= _TOO_FAR
