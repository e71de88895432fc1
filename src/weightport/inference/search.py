"""Guess, run, and repair the first thing that is off, until the whole run agrees with the reference's.

A repair's trial runs stop just past the fault, and what it finds in one block becomes the guess for the blocks after
it. So the work grows linearly with depth.
"""

from __future__ import annotations

from collections import Counter

from weightport.inference.marks import EXACT, Reading
from weightport.inference.repair import LOOKAHEAD, Fault, Repair
from weightport.inference.trials import Trials
from weightport.inference.variations import Sizes

_FIRST_REACH = 24
_GROWTH = 16
"""While nothing needs repair, each run goes this many times further than the last."""
_JUMP = 5
"""A right layer multiplies the error that reaches it by no more than this."""
_TOO_FAR = 0.25
"""However noisy the run, a mark that is this far off is wrong."""
_CHANCE = 0.9
"""Activations that have nothing to do with each other come this near."""
_MOST_FAILURES = 6
"""After so many repairs in a row have failed, the port's code is wrong and activations have no more to tell."""


class Search:
    def __init__(self, trials: Trials, sizes: Sizes) -> None:
        self._trials, self._sizes, self._marks = trials, sizes, trials.marks
        self._errors: list[float] = []
        self._examined: set[tuple[str, ...]] = set()
        self._hopeless: dict[tuple[str, ...], float] = {}
        self._vain_attempts: Counter[str] = Counter()
        self._failures = 0

    def solve(self) -> Reading:
        """The best guess, on a whole run."""
        trials, last = self._trials, len(self._marks) - 1
        reading, reach = trials.read(trials.guesser.complete(()), _FIRST_REACH), _FIRST_REACH
        repaired_at = -1
        for index, mark in enumerate(self._marks):
            if reach < min(index + LOOKAHEAD, last):
                reach = index + _FIRST_REACH if reach == repaired_at + LOOKAHEAD else _GROWTH * reach
                reading = trials.read(reading.guess, reach)
            if self._needs_repair(reading, index):
                repaired = self._repaired(reading, index)
                if repaired is not reading:
                    reading, reach, repaired_at = repaired, index + LOOKAHEAD, index
            elif reading.has_twin(mark) and reading.error(mark) <= self._tolerance:
                self._errors.append(reading.error(mark))
                self._failures = 0
            self._examined.add(mark.series)
        return reading

    @property
    def _noise(self) -> float:
        """The error that recent marks had, and that no other weights would lessen."""
        return max((error for error in self._errors[-8:] if error < _TOO_FAR), default=0.0)

    @property
    def _tolerance(self) -> float:
        return max(self._trials.floor, min(_JUMP * self._noise, _TOO_FAR))

    def _needs_repair(self, reading: Reading, index: int) -> bool:
        mark = self._marks[index]
        if reading.stray(mark):
            return True
        error = reading.error(mark)
        if not reading.has_twin(mark) or error <= EXACT or self._failures >= _MOST_FAILURES:
            return False
        if error <= self._tolerance:
            # Noise can hide a wrong choice, so the alternatives are tried once anyway.
            return error > _JUMP * EXACT and mark.side != "output" and mark.series not in self._examined
        return error > _JUMP * self._hopeless.get(mark.series, 0.0) and not self._is_explained(reading, index)

    def _is_explained(self, reading: Reading, index: int) -> bool:
        """Whether a mark that is off merely has no twin, or passes on an error that it was given."""
        mark = self._marks[index]
        if mark.side == "input":
            after = self._marks[index + 1]
            return after.call is mark.call and reading.error(after) <= self._tolerance
        before = self._marks[index - 1]
        is_inherited = before.call is mark.call and reading.error(mark) < min(2 * reading.error(before), 0.9)
        return mark.side == "output" and is_inherited

    def _repaired(self, reading: Reading, index: int) -> Reading:
        mark = self._marks[index]
        before = reading.error(mark)
        # A layer that was varied in vain gets a second chance only where the error leaps.
        chances = 2 if before > self._tolerance and not self._failures else 1
        cleared = frozenset(series for series, count in self._vain_attempts.items() if count >= chances)
        repair = Repair(self._trials, self._sizes, reading, Fault(index, self._noise, self._tolerance, cleared))
        best = repair.best()
        repaired = best if self._is_progress(reading, best, index) else reading
        error = repaired.error(mark)
        if error > _JUMP * EXACT:
            self._vain_attempts.update(repair.varied)
        if error > self._tolerance:
            self._hopeless[mark.series] = error
        self._failures = self._failures + 1 if error > self._tolerance else 0
        self._errors.append(error)
        return repaired

    def _is_progress(self, reading: Reading, best: Reading, index: int) -> bool:
        mark, ahead = self._marks[index], self._marks[min(index + LOOKAHEAD, len(self._marks) - 1)]
        if mark.series in self._examined and not reading.stray(mark):
            # A small gain is no reason for a block to differ from those before it.
            return _JUMP * best.error(mark) <= reading.error(mark)
        return min(best.error(mark), reading.error(mark)) <= _CHANCE or best.error(ahead) <= _TOO_FAR
