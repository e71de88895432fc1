"""One step of a run, as recorded, and how well a guess at its computation reproduces it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from weightport.comparison.arrays.layouts import sample_positions
from weightport.comparison.arrays.numerics import relative_error, single

T = TypeVar("T")
F = TypeVar("F", bound="Form")

_SAMPLE_SIZE = 8192
_FEWEST_ROWS, _MOST_ROWS = 12, 64


@dataclass(frozen=True)
class Table:
    """How an output is read as the matrix whose rows a form predicts."""

    width: int | None = None
    """By default, the length of the last axis."""
    heads_first: bool = False

    def of(self, output: np.ndarray) -> np.ndarray:
        output = output.swapaxes(-3, -2) if self.heads_first else np.atleast_1d(output)
        return output.reshape(-1, self.width or output.shape[-1])


class Form:
    """A guess at what a step computes. It predicts a few rows of the output, since a search tries many guesses."""

    @property
    def operands(self) -> tuple[int, ...]:
        """The positions of the sources that it reads."""
        raise NotImplementedError

    @property
    def table(self) -> Table:
        return Table()

    def predict(self, step: Step, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Step:
    """The arrays that some code had in hand, latest first, and the one that it made from them."""

    sources: Sequence[np.ndarray]
    output: np.ndarray
    discrepancy: np.ndarray
    """How far the two runs are apart in each element of the output."""
    observed: tuple[Callable[[np.ndarray], np.ndarray], np.ndarray] | None = None
    """If the output itself went unrecorded: what was done to its rows next, and the rows that came of it."""
    _memory: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def residual(self, form: Form) -> float:
        """The relative error of the form's prediction."""
        return self.remember(form, lambda: self._residual(form))

    def best(self, forms: Iterable[F], good_enough: float = 0.0) -> F | None:
        """The first of the forms with the least residual."""
        found, least = None, np.inf
        for form in forms:
            if (residual := self.residual(form)) < least:
                found, least = form, residual
            if least <= good_enough:
                break
        return found

    def rows(self, table: Table) -> np.ndarray:
        """The rows on which forms are judged."""
        return self.remember((table, "rows"), lambda: _rows_to_judge(table.of(self.discrepancy)))

    def remember(self, key: Hashable, compute: Callable[[], T]) -> T:
        if key not in self._memory:
            self._memory[key] = compute()
        return self._memory[key]

    def _residual(self, form: Form) -> float:
        table, rows = form.table, self.rows(form.table)
        try:
            predicted = form.predict(self, rows)
        except ValueError:  # The guess combines arrays whose shapes do not go together.
            return np.inf
        if self.observed is None:
            return misfit(predicted, self.remember((table, "output"), lambda: table.of(self.output)[rows]))
        following, outcome = self.observed
        has_same_rows = len(outcome) * predicted.shape[1] == self.output.size
        return misfit(following(predicted), outcome[rows]) if has_same_rows else np.inf


def misfit(predicted: np.ndarray, recorded: np.ndarray) -> float:
    """The relative error of a prediction, which may be right in predicting a NaN."""
    predicted, recorded = single(predicted), single(recorded)
    error = relative_error(predicted, recorded)
    if error < np.inf:
        return error
    rest = np.isfinite(predicted) | np.isfinite(recorded)
    return relative_error(predicted[rest], recorded[rest]) if rest.any() else np.inf


def round_numbers(lowest_power: int, highest_power: int) -> list[float]:
    """Numbers with one significant digit, as people write settings; the powers of ten first."""
    return [float(f"{digit}e{power}") for digit in range(1, 10) for power in range(lowest_power, highest_power + 1)]


def _rows_to_judge(discrepancy: np.ndarray) -> np.ndarray:
    """The rows where the runs differ most, since a fault may touch few, and as many others."""
    count = min(max(_SAMPLE_SIZE // discrepancy.shape[1], _FEWEST_ROWS), _MOST_ROWS) // 2
    worst = np.argsort(discrepancy.sum(axis=1), kind="stable")[-count:]
    return np.union1d(worst, sample_positions(len(discrepancy), 2 * count if len(discrepancy) <= 2 * count else count))
