"""An elementwise function of one array, perhaps multiplied by another as in a gated feed-forward layer."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from weightport.comparison.arrays.layouts import Window, layouts
from weightport.comparison.arrays.numerics import double, is_float
from weightport.comparison.replay.steps import Form, Step

_RECENT = 4
erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


IDENTITY = "no activation"
EXACT_GELU, TANH_GELU = "the exact GELU (erf)", "the tanh approximation of GELU"
FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "ReLU": lambda x: np.maximum(x, 0),
    EXACT_GELU: lambda x: x * (1 + erf(x / math.sqrt(2))) / 2,
    TANH_GELU: lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "quick GELU, x * sigmoid(1.702 x)": lambda x: x * sigmoid(1.702 * x),
    "SiLU (swish)": lambda x: x * sigmoid(x),
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "ReLU6": lambda x: np.clip(x, 0, 6),
    "squared ReLU": lambda x: np.maximum(x, 0) ** 2,
    "ELU": lambda x: np.where(x > 0, x, np.expm1(x)),
    "SELU": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "Mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "hard swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "hard sigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "leaky ReLU with slope 0.01": lambda x: np.maximum(x, 0.01 * x),
    "leaky ReLU with slope 0.1": lambda x: np.maximum(x, 0.1 * x),
    "leaky ReLU with slope 0.2": lambda x: np.maximum(x, 0.2 * x),
    "leaky ReLU with slope 0.3": lambda x: np.maximum(x, 0.3 * x),
    IDENTITY: lambda x: x,
}


@dataclass(frozen=True)
class Factor:
    """A source as large as the output, one half of a source twice as wide, or the sum of two sources."""

    source: int
    half: Window | None = None
    addend: int | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.source,) if self.addend is None else (self.source, self.addend)

    def read(self, step: Step, rows: np.ndarray) -> np.ndarray:
        def cut() -> np.ndarray:
            if self.addend is not None:
                return Factor(self.source).read(step, rows) + Factor(self.addend).read(step, rows)
            source = step.sources[self.source]
            if not self.half and source.shape != step.output.shape:
                source = layouts(source.shape, step.output.shape)[0].apply(source)  # Its channels may have moved.
            table = source.reshape(step.output.size // step.output.shape[-1], -1)[rows]
            return double(self.half.apply(table) if self.half else table).reshape(len(rows), -1)

        return step.remember(self, cut)


@dataclass(frozen=True)
class Activation(Form):
    function: str
    argument: Factor
    multiplier: Factor | None = None

    @property
    def operands(self) -> tuple[int, ...]:
        return self.argument.operands + (self.multiplier.operands if self.multiplier else ())

    def predict(self, step: Step, rows: np.ndarray) -> np.ndarray:
        key = (self.function, self.argument)
        activated = step.remember(key, lambda: FUNCTIONS[self.function](self.argument.read(step, rows)))
        return activated * self.multiplier.read(step, rows) if self.multiplier else activated


def fit_activation(step: Step, among: Iterable[int], good_enough: float) -> Activation | None:
    factors = list(_factors(step, among))[:_RECENT]
    shapes = [(argument, multiplier) for multiplier in (None, *factors) for argument in factors]
    wholes = [factor.source for factor in factors if not factor.half]
    shapes += [(Factor(first, addend=second), None) for first, second in combinations(wholes, 2)]
    # A rough fit by one function of each build shows which arrays are involved, before all the functions are tried.
    rough = [Activation(function, *shape) for shape in shapes for function in ("SiLU (swish)", "tanh", "sigmoid")]
    rough.sort(key=step.residual)
    likely = dict.fromkeys((form.argument, form.multiplier) for form in rough[:3] if step.residual(form) < 1)
    return step.best((Activation(function, *shape) for shape in likely for function in FUNCTIONS), good_enough)


def _factors(step: Step, among: Iterable[int]) -> Iterator[Factor]:
    for position in among:
        source, width = step.sources[position], step.output.shape[-1]
        if is_float(source) and source.size == step.output.size:
            yield Factor(position)
        elif is_float(source) and source.size == 2 * step.output.size and source.shape[-1] == 2 * width:
            yield from (Factor(position, Window(1, start, start + width)) for start in (0, width))
