"""GELU in half precision, bit for bit. Its two variants differ by less than rounding, but they round differently."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from weightport.comparison.arrays.numerics import double, rounded
from weightport.comparison.replay.activations import EXACT_GELU, FUNCTIONS, TANH_GELU, Activation, erf
from weightport.comparison.replay.steps import Step

Rounding = Callable[[np.ndarray], np.ndarray]

# The wrong variant has to miss this many values, and this many times more than the right one does.
_FEWEST_MISSES, _CLEARLY = 6, 4
_MOST_MISSED = 0.01


def gelu_variant(step: Step, form: Activation, dtype: str) -> str | None:
    """The variant that gives the very bits of the step's output, if one does and the other does not."""

    def round_off(values: np.ndarray) -> np.ndarray:
        return double(rounded(values, dtype))

    rows = step.rows(form.table)
    x, recorded = form.argument.read(step, rows), form.table.of(step.output)[rows]
    multiplier = form.multiplier.read(step, rows) if form.multiplier else 1
    # Far in the negative tail, libraries differ in how they round to zero.
    is_plain = np.abs(x) < 3
    values, places = np.unique(x, return_inverse=True)
    misses = dict.fromkeys((EXACT_GELU, TANH_GELU), x.size)
    for name, activated in _spellings(values, round_off):
        missed = (round_off(activated[places] * multiplier) != recorded) & is_plain
        misses[name] = min(misses[name], int(missed.sum()))
    best, other = sorted(misses, key=misses.__getitem__)
    is_exact = misses[best] <= _MOST_MISSED * x.size
    return best if is_exact and misses[other] >= max(_FEWEST_MISSES, _CLEARLY * misses[best]) else None


def _spellings(x: np.ndarray, round_off: Rounding) -> Iterator[tuple[str, np.ndarray]]:
    """Each variant as libraries compute it: in one kernel, or with every operation rounded."""
    for name in (EXACT_GELU, TANH_GELU):
        yield name, round_off(FUNCTIONS[name](x))
    constants = np.array([math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715])
    # torch keeps a constant in full precision, while JAX and MLX round it.
    for root_2, root_half, slope, weight in (constants, round_off(constants)):
        yield EXACT_GELU, round_off(x * round_off(1 + round_off(erf(round_off(x / root_2)))) / 2)
        yield EXACT_GELU, round_off(x * round_off(1 + erf(round_off(x * root_half))) / 2)
        for cube in (round_off(x**3), round_off(round_off(x * x) * x)):
            inner = round_off(slope * round_off(x + round_off(weight * cube)))
            yield TANH_GELU, round_off(x * round_off(1 + round_off(np.tanh(inner))) / 2)
