"""Ops that compute. Narrow floats are widened first, and the result is rounded to their dtype once."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace

from weightport.core.dtypes import DTYPES, DType, dtype_of
from weightport.core.errors import CastError
from weightport.recipes.context import Context
from weightport.recipes.ops.base import BuiltinOp, Op, axis_of
from weightport.recipes.ops.checked import Checked
from weightport.tensors import derived
from weightport.tensors.casts import cast
from weightport.tensors.tensor import Tensor

FLOAT32, FLOAT64 = DTYPES["float32"], DTYPES["float64"]


def dtype_named(text: str, context: Context) -> DType:
    """A dtype by its name, or by the name of a param that holds one."""
    return dtype_of(context(text) if text in context.environment.params.declared else text)


def cast_to(tensor: Tensor, type: DType, context: Context) -> Tensor:
    return cast(tensor, type, context.name, context.environment.overflow)


def widened(tensor: Tensor, context: Context) -> Tensor:
    if tensor.type.kind != "float" or tensor.type.itemsize == 1:
        raise ValueError("it computes with floats of 16 bits or more; cast first")
    return tensor if tensor.type == FLOAT64 else cast_to(tensor, FLOAT32, context)


@Op.register
class Cast(BuiltinOp, frozen=True):
    """Change the dtype. A value that does not fit is an error."""

    name = "cast"
    dtype: str

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        context.remember([tensor.type.name for tensor in tensors])
        return [cast_to(tensor, dtype_named(self.dtype, context), context) for tensor in tensors]

    def inverse(self) -> Op:
        return _CastBack()


class _CastBack(BuiltinOp, frozen=True):
    name = "undo cast"

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if context.note is None:
            context.admit("the dtype before `cast` is not recorded, so the present one stays")
            return tensors
        return [self._back(tensor, dtype_of(old), context) for tensor, old in zip(tensors, context.note, strict=True)]

    def _back(self, tensor: Tensor, old: DType, context: Context) -> Tensor:
        if old.kind != tensor.type.kind and tensor.type.kind != "int":
            context.admit(f"{tensor.type} is not cast back to {old}, which might not hold its values")
            return tensor
        if old != tensor.type and old.itemsize >= tensor.type.itemsize and old.kind == "float":
            context.admit(f"the precision that the cast from {old} to {tensor.type} lost does not come back")
        return cast_to(tensor, old, context)


class _Arithmetic(BuiltinOp, frozen=True):
    by: float | int | str

    function: ClassVar[np.ufunc]

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        by, name = context.value(self.by), context.name
        if not isinstance(by, int | float) or not abs(by) < 1e38:
            raise ValueError(f"{by!r} is not a finite number")
        self._check(by, context)

        def compute(values: np.ndarray) -> np.ndarray:
            try:
                with np.errstate(all="ignore", over="raise"):
                    return self.function(values, float(by))
            except FloatingPointError as error:
                raise CastError(f"`{self}` takes values of {name!r} past the range of {tensor.type}.") from error

        wide = widened(tensor, context)
        return cast_to(Checked(compute, [wide], wide.type), tensor.type, context)

    def _check(self, by: float, context: Context) -> None:
        """Refuse an operand, or admit to what it loses."""


@Op.register
class Scale(_Arithmetic, frozen=True):
    """Multiply by a number."""

    name = "scale"
    function = np.multiply

    def inverse(self) -> Op:
        return _Unscale(self.by)


class _Unscale(_Arithmetic, frozen=True):
    name = "undo scale"
    function = np.divide

    def _check(self, by: float, context: Context) -> None:
        if by == 0:
            raise ValueError("scaling by 0 lost every value")
        if abs(math.frexp(by)[0]) != 0.5:
            context.admit("`scale` rounds, so its inverse may differ from the original in the last bits")


@Op.register
class Shift(_Arithmetic, frozen=True):
    """Add a number."""

    name = "shift"
    function = np.add

    def inverse(self) -> Op:
        return _Unshift(self.by)


class _Unshift(_Arithmetic, frozen=True):
    name = "undo shift"
    function = np.subtract

    def _check(self, by: float, context: Context) -> None:
        context.admit("`shift` rounds, so its inverse loses the low bits of values much smaller than the shift")


def _total(values: np.ndarray, axis: int) -> np.ndarray:
    # -0.0 + 0.0 is 0.0, but a sum over padding must give the first entry back bit for bit.
    first, rest = np.moveaxis(values, axis, 0)[0], np.moveaxis(values, axis, 0)[1:]
    return np.where(rest.any(axis=0), values.sum(axis, dtype=np.float64), first)


def _average(values: np.ndarray, axis: int) -> np.ndarray:
    return values.mean(axis, dtype=np.float64)


class _Reduction(BuiltinOp, frozen=True):
    axis: int | None = None

    function: ClassVar[Callable[..., Any]]

    def count(self, inputs: int, outputs: int) -> int:
        return 1 if self.axis is None else inputs

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if self.axis is not None:
            return super().apply_group(tensors, context)
        if len(tensors) == 1:
            raise ValueError("it needs an axis, or a group of tensors")
        return [replace(self, axis=0).apply(derived.stack(tensors), context)]

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        axis = axis_of(tensor, self.axis or 0)
        if not tensor.shape[axis]:
            raise ValueError(f"axis {axis} is empty")
        shape = tensor.shape[:axis] + tensor.shape[axis + 1 :]
        function = partial(type(self).function, axis=axis)
        return cast_to(derived.Computed(function, [widened(tensor, context)], shape, FLOAT64), tensor.type, context)


@Op.register
class Sum(_Reduction, frozen=True):
    """Add up along an axis; with none, add the tensors of a group."""

    name = "sum"
    function = _total


@Op.register
class Mean(_Reduction, frozen=True):
    """Average along an axis; with none, average the tensors of a group."""

    name = "mean"
    function = _average
