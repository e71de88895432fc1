"""Ops that fold a normalization into the weights beside it. They compute in float64 and round once."""

import numpy as np

from weightport.core.errors import CastError, RecipeError
from weightport.recipes.context import Context
from weightport.recipes.ops.base import BuiltinOp, Op, axis_of
from weightport.recipes.ops.checked import CheckedWhole
from weightport.recipes.ops.values import FLOAT64, cast_to, widened
from weightport.tensors.derived import Computed
from weightport.tensors.tensor import Tensor


@Op.register
class WeightNorm(BuiltinOp, frozen=True):
    """Fold a group of gain and direction into `g * v / |v|`. The norm runs over the axes where `g` has size 1."""

    name = "weight_norm"

    def count(self, inputs: int, outputs: int) -> int:
        return 1

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if len(tensors) != 2:
            raise ValueError("it takes a group of two tensors: the gain, then the direction")
        gain, direction = tensors
        sizes = gain.shape or (1,) * direction.ndim
        if len(sizes) != direction.ndim or any(g not in (1, v) for g, v in zip(sizes, direction.shape, strict=True)):
            raise ValueError("the gain comes first, and has size 1 on the axes of the norm")
        axes, name = tuple(axis for axis, size in enumerate(sizes) if size == 1), context.name

        def fold(g: np.ndarray, v: np.ndarray) -> np.ndarray:
            v = v.astype(np.float64)
            norm = np.sqrt(np.square(v).sum(axes, keepdims=True))
            if not norm.all():
                raise CastError(f"The direction that goes with {name!r} has a norm of 0, so the weight would be NaN.")
            return g * v / norm

        inputs = [widened(tensor, context) for tensor in tensors]
        return [cast_to(CheckedWhole(fold, inputs, direction.shape, FLOAT64), direction.type, context)]


@Op.register
class BatchNorm(BuiltinOp, frozen=True):
    """Fold a group of weight, bias, gain, offset, mean and variance into a weight and a bias.

    The bias may be absent. With no weight either, the result is a scale and a shift. `axis` is that of the weight's
    output channels.
    """

    name = "batch_norm"
    epsilon: float | str = 1e-5
    axis: int = 0

    def count(self, inputs: int, outputs: int) -> int:
        if not 4 <= inputs <= 6:
            raise RecipeError(
                "`batch_norm` takes a group of the layer's weight and bias, if any, and then the norm's gain, offset, "
                f"mean and variance; this one has {inputs} tensors."
            )
        return 2

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        *layer, gain, offset, mean, variance = (widened(tensor, context) for tensor in tensors)
        if gain.ndim != 1 or any(vector.shape != gain.shape for vector in (*layer[1:], offset, mean, variance)):
            raise ValueError("all but the weight must be vectors of one length")
        scale = self._scale(gain, variance, context)
        weight = self._scaled(layer[0], scale) if layer else scale
        bias = Computed(_folded_bias, [scale, offset, mean, *layer[1:]], gain.shape, FLOAT64)
        return [cast_to(folded, tensors[0].type, context) for folded in (weight, bias)]

    def _scale(self, gain: Tensor, variance: Tensor, context: Context) -> Tensor:
        epsilon, (name, *_) = float(context.value(self.epsilon)), context.sources[-1] or (context.name,)

        def scale(gains: np.ndarray, variances: np.ndarray) -> np.ndarray:
            padded = variances.astype(np.float64) + epsilon
            if (padded <= 0).any():
                raise CastError(f"{name!r} is not positive, so it is no variance. It comes last in the group.")
            return gains / np.sqrt(padded)

        return CheckedWhole(scale, [gain, variance], gain.shape, FLOAT64)

    def _scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        axis = axis_of(weight, self.axis)
        if weight.shape[axis] != scale.size:
            raise ValueError(f"axis {axis} of the weight should be that of the {scale.size} channels")
        along_axis = scale.reshape((-1,) + (1,) * (weight.ndim - axis - 1))
        return Computed(np.multiply, [weight, along_axis], weight.shape, FLOAT64)


def _folded_bias(scale: np.ndarray, offset: np.ndarray, mean: np.ndarray, bias: np.ndarray | int = 0) -> np.ndarray:
    return (bias - mean.astype(np.float64)) * scale + offset
