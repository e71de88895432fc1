"""Layer, RMS, group and batch normalization, as one formula with settings."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Literal

import numpy as np

from weightport.comparison.arrays.layouts import Shape, divisors
from weightport.comparison.arrays.numerics import SINGLE, double, is_float
from weightport.comparison.replay.steps import Form, Step, round_numbers

Scope = Literal["channels", "groups", "batch", "stored"]
_Sample = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]

# torch's RMSNorm defaults to the spacing of its dtype.
EPSILONS = (1e-5, 1e-6, 1e-12, 1e-3, 0.0, *round_numbers(-12, -1), SINGLE, 2.0**-10, 2.0**-7)
_MOST_GROUPS = 64


@dataclass(frozen=True)
class Norm(Form):
    source: int
    shape: Shape
    """The source as (examples, positions before the channels, channels, positions after them)."""
    scope: Scope
    """What the mean and variance are taken over."""
    vectors: Mapping[str, np.ndarray] = field(compare=False)
    gain: str | None = None
    bias: str | None = None
    mean: str | None = None
    variance: str | None = None
    groups: int = 1
    centered: bool = True
    epsilon: float = 1e-5
    epsilon_outside_root: bool = False
    unbiased: bool = False
    gain_offset: float = 0.0

    @property
    def operands(self) -> tuple[int, ...]:
        return (self.source,)

    def predict(self, step: Step, rows: np.ndarray) -> np.ndarray:
        values, channel, mean, variance, count = self._remembered_sample(step, rows)
        if self.scope == "stored":
            mean, variance = self._vector(self.mean, channel, 0), self._vector(self.variance, channel, 1)
        elif not self.centered:
            mean, variance = np.zeros(()), variance + mean**2
        if self.unbiased:
            variance = variance * count / max(count - 1, 1)
        spread = np.sqrt(variance) + self.epsilon if self.epsilon_outside_root else np.sqrt(variance + self.epsilon)
        gain = self._vector(self.gain, channel, 1) + self.gain_offset
        return (values - mean) / spread * gain + self._vector(self.bias, channel, 0)

    def cancellation(self, step: Step) -> float:
        """The mean square over the variance: how much a variance taken as a difference magnifies rounding."""
        _, _, mean, variance, _ = self._remembered_sample(step, step.rows(self.table))
        ratios = 1 + mean**2 / (variance + self.epsilon)
        return float(np.sqrt(np.square(ratios).mean())) if self.centered and self.scope != "stored" else 1.0

    def _remembered_sample(self, step: Step, rows: np.ndarray) -> _Sample:
        return step.remember((self.source, self.shape, self.scope, self.groups), lambda: self._sample(step, rows))

    def _vector(self, name: str | None, channel: np.ndarray, default: float) -> np.ndarray:
        return np.array(default) if name is None else self.vectors[name][channel]

    def _sample(self, step: Step, rows: np.ndarray) -> _Sample:
        """For each element of the rows: its value, its channel, and the mean, variance and size of its set."""
        examples, before, channels, after = self.shape
        source, width = step.sources[self.source].reshape(self.shape), step.output.shape[-1]
        index = np.unravel_index(rows[:, None] * width + np.arange(width), self.shape)
        example, channel = index[0], index[2]
        if self.scope == "channels":
            place = np.ravel_multi_index((example, index[1], index[3]), (examples, before, after))
            places, inverse = np.unique(place, return_inverse=True)
            at = np.unravel_index(places, (examples, before, after))
            sets = double(source[at[0], at[1], :, at[2]])
            return double(source[index]), channel, sets.mean(1)[inverse], sets.var(1)[inverse], channels
        # Every other kind of statistics follows from the means of each channel of each example.
        means = step.remember((self.source, self.shape), lambda: _means_of_powers(double(source)))
        if self.scope == "groups":
            size = channels // self.groups
            mean, square = means.reshape(2, examples, -1, size).mean(3)[:, example, channel // size]
        else:
            size, (mean, square) = examples, means.mean(1)[:, channel]
        return double(source[index]), channel, mean, np.maximum(square - mean**2, 0), size * before * after


def _means_of_powers(source: np.ndarray) -> np.ndarray:
    return np.stack([source.mean((1, 3)), np.square(source).mean((1, 3))])


def fit_norm(step: Step, weights: Mapping[str, np.ndarray], epsilons: Sequence[float], exact: float) -> Norm | None:
    """Find the normalization that made the step's output. `epsilons` are tried before the usual ones."""
    vectors = {name: double(weight).ravel() for name, weight in weights.items() if weight.size > 1}
    sizes = {vector.size for vector in vectors.values()}
    sources = [at for at, source in enumerate(step.sources) if source.shape == step.output.shape and is_float(source)]
    if not sources or len(sizes) > 1 or len(vectors) > 4:
        return None
    if not vectors and not 0.1 < np.linalg.norm(step.output) / math.sqrt(step.output.size) < 1.02:
        return None
    blank = Norm(sources[0], (), "channels", vectors, epsilon=next(iter(epsilons), 1e-5))
    shaped = (replace(blank, shape=shape) for shape in _shapes(step.output.shape, sizes))
    norm = step.best((kind for form in shaped for cast in _role_assignments(form) for kind in kinds(cast)), exact)
    if norm is None or step.residual(norm) > 0.9:
        return None
    for _ in range(2):
        if step.residual(norm) <= exact:
            break
        plain = preferred(step, [replace(norm, epsilon=epsilon) for epsilon in (*epsilons, *EPSILONS)], exact)
        if (norm := preferred(step, [plain, *details(plain)], exact)) is plain:
            break
    return norm


def preferred(step: Step, forms: list[Norm], exact: float) -> Norm:
    """The first form that fits about as well as any."""
    if step.residual(forms[0]) <= exact:
        return forms[0]
    least = min(map(step.residual, forms))
    return next(form for form in forms if step.residual(form) <= 1.3 * least)


def kinds(norm: Norm) -> Iterator[Norm]:
    """The same weights with statistics of every other kind."""
    examples, before, channels, after = norm.shape
    plain = replace(norm, groups=1, centered=True)
    if norm.variance:
        yield from (replace(plain, scope=scope) for scope in ("stored", "batch"))
        return
    yield from (replace(plain, scope="channels", centered=centered) for centered in (True, False))
    if examples * before * after > 1:
        yield replace(plain, scope="batch")
    counts = [count for count in divisors(channels) if count <= _MOST_GROUPS or count == channels]
    yield from (replace(plain, scope="groups", groups=count) for count in counts if after > 1 or before > 1)


def details(norm: Norm) -> list[Norm]:
    return [
        replace(norm, unbiased=not norm.unbiased),
        replace(norm, epsilon_outside_root=not norm.epsilon_outside_root),
        replace(norm, unbiased=not norm.unbiased, epsilon_outside_root=not norm.epsilon_outside_root),
    ]


def _role_assignments(norm: Norm) -> Iterator[Norm]:
    """Each way to give the vectors their roles."""
    roles: dict[int, list[tuple[str, ...]]] = {
        0: [()],
        1: [("gain",)],
        2: [("gain", "bias"), ("mean", "variance")],
        3: [("gain", "mean", "variance"), ("bias", "mean", "variance")],
        4: [("gain", "bias", "mean", "variance")],
    }
    for offset in (0.0, 1.0) if len(norm.vectors) in (1, 2) else (0.0,):
        for cast in roles[len(norm.vectors)]:
            for names in permutations(norm.vectors):
                given: dict[str, str] = dict(zip(cast, names, strict=True))
                if "variance" not in given or norm.vectors[given["variance"]].min() >= 0:
                    yield replace(norm, gain_offset=offset, **given)  # type: ignore[arg-type]


def _shapes(shape: Shape, sizes: set[int]) -> Iterator[Shape]:
    """Readings of a shape in which the channels are the last axes, or else the second or first."""
    spans = [(start, len(shape)) for start in reversed(range(len(shape)))] if sizes else [(len(shape) - 1, len(shape))]
    for start, stop in dict.fromkeys([*spans, (1, 2), (0, 1)]):
        channels = math.prod(shape[start:stop])
        if 0 <= start < stop <= len(shape) and sizes <= {channels} and channels > 1:
            examples = shape[0] if start else 1
            yield examples, math.prod(shape[:start]) // examples, channels, math.prod(shape[stop:])
