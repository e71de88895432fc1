"""Convolutions and pooling. Fitting one shows its kernel, stride and padding, whatever the framework's conventions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from weightport.comparison.arrays.layouts import Shape, sample_positions
from weightport.comparison.arrays.numerics import single
from weightport.comparison.replay.steps import misfit

_POSITIONS = 8
_FILTERS = 8
_WRONG_THROUGHOUT = 0.9  # No other way to fill the padding could mend such an error.
_LARGEST_STRIDE = 64
_DILATIONS = (1, 2, 3, 4, 8)
_POOL_SIZES = (2, 3, 4, 5)
# Where an index outside an axis of the given length leads, for each way to fill the padding but zeros.
_FILLS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "zeros": lambda index, length: index,
    "reflection": lambda index, length: length - 1 - np.abs(length - 1 - np.abs(index)),
    "the edge's value": lambda index, length: index.clip(0, length - 1),
    "wrapping around": lambda index, length: index % length,
}
# Patches are (positions, taps, channels), with NaN in the padding.
_POOLS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "the maximum": lambda patches: np.fmax.reduce(patches, axis=1),
    "the maximum, counting the padding as zeros": lambda patches: np.nan_to_num(patches).max(axis=1),
    "the mean, counting the padding as zeros": lambda patches: np.nan_to_num(patches).mean(axis=1),
    "the mean": lambda patches: np.nansum(patches, axis=1) / np.isfinite(patches).sum(axis=1),
}


@dataclass(frozen=True)
class Geometry:
    """Where a window lies for each output position. Every tuple has an entry for each spatial axis."""

    size: Shape
    stride: Shape
    dilation: int
    before: Shape
    after: Shape
    upsampling: int = 1
    """The stride of a transposed convolution, which spreads its input out."""
    fill: str = "zeros"

    def patches(self, x: np.ndarray, positions: tuple[np.ndarray, ...]) -> np.ndarray:
        """What the window sees at each output position, with NaN for zeros of padding. `x` has its channels last."""
        taps = np.unravel_index(np.arange(math.prod(self.size)), self.size)
        index, inside = [positions[0][:, None]], np.ones((), bool)
        for axis, length in enumerate(x.shape[1:-1]):
            spread = positions[axis + 1][:, None] * self.stride[axis] + taps[axis] * self.dilation - self.before[axis]
            place = _FILLS[self.fill](spread // self.upsampling, length)
            inside = inside & (spread % self.upsampling == 0) & (place >= 0) & (place < length)
            index.append(place.clip(0, length - 1))
        return np.where(inside[..., None], single(x[tuple(index)]), np.nan)


@dataclass(frozen=True, eq=False)
class Sliding:
    geometry: Geometry
    residual: float
    name: str
    """The name of the stored kernel, or what a pool takes of each window."""
    kernel: np.ndarray | None = None
    """As (outputs, *size, inputs)."""


def fit_convolution(
    x: np.ndarray, y: np.ndarray, weights: Mapping[str, np.ndarray], tolerance: float
) -> Sliding | None:
    name = max(weights, key=lambda name: weights[name].size, default="")
    if not weights or not 3 <= weights[name].ndim <= 5:
        return None
    return _plainest(_convolutions(x, y, name, weights), tolerance)


def _convolutions(x: np.ndarray, y: np.ndarray, name: str, weights: Mapping[str, np.ndarray]) -> Iterator[Sliding]:
    for image, result in _images(x, y, weights[name].ndim - 2):
        positions, recorded = _sample(result)
        biases = [other.ravel() for key, other in weights.items() if key != name and other.size == result.shape[-1]]
        bias = single(biases[0]) if biases else np.zeros(result.shape[-1], np.float32)
        for kernel in _kernels(weights[name], image, result):
            # A few filters are enough to tell the readings apart.
            by_group = np.arange(len(kernel)).reshape(image.shape[-1] // kernel.shape[-1], -1)[:, :_FILTERS]
            chosen = by_group[: _FILTERS // by_group.shape[1]]
            filters, channels = single(kernel[chosen]), image[..., : len(chosen) * kernel.shape[-1]]
            for outline in _geometries(image, result, kernel.shape[1:-1]):
                for geometry in (replace(outline, fill=fill) for fill in _FILLS):
                    predicted = _convolve(geometry.patches(channels, positions), filters) + bias[chosen]
                    residual = _misfit_up_to_relu(predicted, recorded[:, chosen])
                    yield Sliding(geometry, residual, name, kernel)
                    if residual > _WRONG_THROUGHOUT or outline.upsampling > 1:
                        break


def _convolve(patches: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Patches times (groups, filters, *size, inputs), as (positions, groups, filters)."""
    groups, count, *_, inputs = filters.shape
    grouped = np.where(np.isnan(patches), 0, patches).reshape(len(patches), -1, groups, inputs).transpose(2, 0, 1, 3)
    products = grouped.reshape(groups, len(patches), -1) @ filters.reshape(groups, count, -1).swapaxes(1, 2)
    return products.swapaxes(0, 1)


def fit_pool(x: np.ndarray, y: np.ndarray, tolerance: float) -> Sliding | None:
    fits = []
    for rank in (2, 1) if x.size > y.size or x.ndim > 3 else ():
        for image, result in _images(x, y, rank):
            positions, recorded = _sample(result)
            for size in _POOL_SIZES if image.shape[-1] == result.shape[-1] and image.size >= result.size else ():
                for geometry in _geometries(image, result, (size,) * rank, dilations=(1,)):
                    patches = geometry.patches(image, positions)
                    with np.errstate(all="ignore"):
                        misfits = {name: _misfit_up_to_relu(pool(patches), recorded) for name, pool in _POOLS.items()}
                    fits += [Sliding(geometry, residual, name) for name, residual in misfits.items()]
    return _plainest(fits, tolerance)


def _plainest(fits: Iterable[Sliding], tolerance: float) -> Sliding | None:
    """The first that fits about as well as any. One that fits very well ends the search."""
    good = []
    for fit in fits:
        if fit.residual <= tolerance / 3:
            return fit
        good += [fit] if fit.residual <= tolerance else []
    return next((fit for fit in good if fit.residual <= 1.3 * min(other.residual for other in good)), None)


def _misfit_up_to_relu(predicted: np.ndarray, recorded: np.ndarray) -> float:
    return misfit(np.maximum(predicted, 0) if recorded.min() == 0 else predicted, recorded)


def _images(x: np.ndarray, y: np.ndarray, rank: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Both arrays as (examples, *space, channels), for each place that their channels may have."""

    def readings(array: np.ndarray) -> Iterator[np.ndarray]:
        if array.ndim > rank:
            batched = array.reshape(-1, *array.shape[-rank - 1 :])
            yield from (batched, np.moveaxis(batched, 1, -1))

    return ((image, result) for image, result in product(readings(x), readings(y)) if len(image) == len(result))


def _sample(result: np.ndarray) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """Some positions, among them the first and last corner, where padding shows; and the channels at each."""
    count = math.prod(result.shape[:-1])
    positions = np.unravel_index(np.union1d(sample_positions(count, _POSITIONS), [0, count - 1]), result.shape[:-1])
    return positions, single(result[positions])


def _kernels(stored: np.ndarray, image: np.ndarray, result: np.ndarray) -> Iterator[np.ndarray]:
    """Each framework's reading of a kernel that suits these channels, as (outputs, *size, inputs)."""
    inputs, outputs = image.shape[-1], result.shape[-1]
    is_upsampling = math.prod(result.shape[1:-1]) > math.prod(image.shape[1:-1])
    for axes in ((0, 1), (-1, -2), (0, -1), (1, 0), (-2, -1)):
        kernel = np.moveaxis(stored, axes, (0, -1))
        groups, left_over = divmod(inputs, kernel.shape[-1])
        if len(kernel) == outputs and not left_over and outputs % groups == 0:
            yield kernel
            if is_upsampling:
                yield np.flip(kernel, axis=tuple(range(1, kernel.ndim - 1)))


def _geometries(
    image: np.ndarray, result: np.ndarray, size: Shape, dilations: Shape = _DILATIONS
) -> Iterator[Geometry]:
    """The usual geometries that lead from one spatial shape to the other."""
    lengths, wanted, taps = np.array(image.shape[1:-1]), np.array(result.shape[1:-1]), np.array(size)
    growth = float((wanted / lengths).min())
    upsamplings = range(1, min(int(growth) + 2, _LARGEST_STRIDE) + 1) if growth > 1.2 else [1]
    for upsampling, dilation in product(upsamplings, dilations if taps.max() > 1 else [1]):
        reach, spread = dilation * (taps - 1), (lengths - 1) * upsampling + 1
        for stride in _strides(spread, wanted, reach) if upsampling == 1 else [np.ones_like(wanted)]:
            total = (wanted - 1) * stride + reach + 1 - spread
            if (total <= -stride).any() or (
                total >= (2 * reach if dilation == 1 else reach + 1) + upsampling + 2
            ).any():
                continue
            total = total.clip(0)
            starts = (reach // 2, (total + 1) // 2, total // 2, 0 * total, total, reach, (reach + 1) // 2)
            for before in dict.fromkeys(tuple(start.tolist()) for start in starts):
                after = tuple((total - before).clip(0).tolist())
                yield Geometry(size, tuple(stride.tolist()), dilation, before, after, upsampling)


def _strides(lengths: np.ndarray, wanted: np.ndarray, reach: np.ndarray) -> Iterator[np.ndarray]:
    """The same stride along every axis, and then the ratios of the lengths."""
    largest = int(((lengths + reach) // np.maximum(wanted - 1, 1)).min())
    yield from (np.full_like(wanted, stride) for stride in range(1, min(largest, _LARGEST_STRIDE) + 1))
    ratios = np.maximum(np.round(lengths / wanted), 1).astype(int)
    if len(set(ratios.tolist())) > 1:
        yield ratios
