"""A matrix product or a table lookup. Fitting one shows which matrix a layer applies, however it stores it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from weightport.comparison.arrays.layouts import sample_positions
from weightport.comparison.arrays.numerics import is_float, single
from weightport.comparison.replay.activations import FUNCTIONS
from weightport.comparison.replay.steps import misfit

_ROWS = 8


@dataclass(frozen=True, eq=False)
class Linear:
    name: str
    """The name of the stored matrix."""
    matrix: np.ndarray
    """As (inputs, outputs), or (entries, outputs) for a table."""
    bias: np.ndarray | None
    residual: float
    activated: bool
    """Whether the layer goes on to apply an activation."""

    @property
    def is_square(self) -> bool:
        return self.matrix.shape[0] == self.matrix.shape[1]

    def transposed(self) -> Linear:
        return replace(self, matrix=self.matrix.T)

    def of(self, x: np.ndarray) -> np.ndarray:
        """The layer's output, a row for each input vector."""
        product = single(x).reshape(-1, len(self.matrix)) @ self.matrix
        return product if self.bias is None else product + self.bias


def fit_linear(x: np.ndarray, y: np.ndarray, weights: Mapping[str, np.ndarray], tolerance: float) -> Linear | None:
    """Find the reading of the weights that turns `x` into `y`, allowing for an activation built into the layer."""
    if not weights or not y.ndim:
        return None
    name = max(weights, key=lambda name: weights[name].size)
    stored = weights[name]
    outputs = math.isqrt(stored.size * y.size // x.size) if is_float(x) else y.shape[-1]
    if stored.ndim < 2 or not outputs or stored.size % outputs or y.size % outputs:
        return None
    count = y.size // outputs
    if x.size != count * (stored.size // outputs if is_float(x) else 1):
        return None
    rows = sample_positions(count, _ROWS)
    x, y = x.reshape(count, -1)[rows], single(y.reshape(count, -1)[rows])
    biases = [single(other).ravel() for key, other in weights.items() if key != name and other.size == outputs]
    bias = biases[0] if biases else None
    fits = []
    with np.errstate(all="ignore"):
        for matrix in _readings(single(stored), outputs):
            product = single(x) @ matrix if is_float(x) else matrix[x[:, 0].astype(int) % len(matrix)]
            predicted = product if bias is None else product + bias
            residual = misfit(predicted, y)
            if activated := residual > tolerance:
                residual = min(misfit(function(predicted[:2]), y[:2]) for function in FUNCTIONS.values())
            fits.append(Linear(name, matrix, bias, residual, activated))
    return min((fit for fit in fits if fit.residual <= tolerance), key=lambda fit: fit.residual, default=None)


def _readings(stored: np.ndarray, outputs: int) -> Iterator[np.ndarray]:
    """The stored array as a matrix, with its output axes last or first."""
    for cut in range(1, stored.ndim):
        if math.prod(stored.shape[cut:]) == outputs:
            yield stored.reshape(-1, outputs)
        if math.prod(stored.shape[:cut]) == outputs:
            yield stored.reshape(outputs, -1).T
    if stored.ndim == 3 and stored.shape[0] * stored.shape[2] == outputs:
        yield stored.swapaxes(0, 1).reshape(-1, outputs)  # One (inputs, outputs) matrix for each head.
