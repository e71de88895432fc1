"""Ops that move or select the values of one tensor."""

from itertools import pairwise
from math import prod
from typing import ClassVar

from weightport.core.errors import RecipeError
from weightport.recipes.context import Context
from weightport.recipes.ops.base import BuiltinOp, Integer, Op, along, axis_of
from weightport.tensors import derived
from weightport.tensors.tensor import Tensor


@Op.register
class Transpose(BuiltinOp, frozen=True):
    """Swap the axes of a matrix, or put the axes in the given order."""

    name = "transpose"
    axes: list[int] | None = None

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        if self.axes is None and tensor.ndim != 2:
            raise ValueError("it is no matrix; list the axes for other ranks, or pass it by with `when: {ndim: 2}`")
        if self.axes is not None and len(self.axes) != tensor.ndim:
            raise ValueError(f"list all its {tensor.ndim} axes in their new order, not only two to swap")
        return tensor.transpose(self.axes and [axis_of(tensor, axis) for axis in self.axes])

    def inverse(self) -> Op:
        if not (axes := self.axes):
            return self
        return Transpose(sorted(range(len(axes)), key=lambda position: axes[position] % len(axes)))


@Op.register
class Reshape(BuiltinOp, frozen=True):
    """The same values in row-major order under another shape; one size may be -1."""

    name = "reshape"
    shape: list[Integer]

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        context.remember([list(tensor.shape) for tensor in tensors])
        return [tensor.reshape([context.integer(size) for size in self.shape]) for tensor in tensors]

    def inverse(self) -> Op:
        return _RestoreShape()


class _RestoreShape(BuiltinOp, frozen=True):
    name = "reshape"

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if context.note is None:
            raise RecipeError(
                f"{context.name!r} has no record of its shape before `reshape`. "
                "Use `rearrange`, which names the axes, or state the way back with `inverse:` in the rule."
            )
        return [tensor.reshape(shape) for tensor, shape in zip(tensors, context.note, strict=True)]


@Op.register
class Flip(BuiltinOp, frozen=True):
    """Reverse the order along some axes."""

    name = "flip"
    axes: int | list[int]

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        axes = [self.axes] if isinstance(self.axes, int) else self.axes
        return tensor.flip(*{axis_of(tensor, axis) for axis in axes})

    def inverse(self) -> Op:
        return self


@Op.register
class Interleave(BuiltinOp, frozen=True):
    """In each head of `size` entries along an axis, turn two halves into neighbouring pairs, from `start` to `stop`.

    It changes between the two conventions of rotary embeddings, also where they cover only a part of each head.
    """

    name = "interleave"
    size: Integer
    axis: int = 0
    start: Integer = 0
    stop: Integer | None = None

    factors: ClassVar[tuple[int, int]] = (2, -1)

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        axis, size, start = axis_of(tensor, self.axis), context.integer(self.size), context.integer(self.start)
        stop = size if self.stop is None else context.integer(self.stop)
        if not 0 <= start < stop <= size or (stop - start) % 2:
            raise ValueError(f"{start} to {stop} is not an even number of the {size} entries of a head")
        if tensor.shape[axis] % size:
            raise ValueError(f"axis {axis} does not divide into heads of {size}")
        outer, inner = prod(tensor.shape[:axis]) * (tensor.shape[axis] // size), prod(tensor.shape[axis + 1 :])
        heads = tensor.reshape(outer, size, inner)
        before, rotary, after = (along(heads, 1, slice(*ends)) for ends in pairwise((0, start, stop, size)))
        rotary = rotary.reshape(outer, *self.factors, inner).transpose((0, 2, 1, 3)).reshape(rotary.shape)
        return derived.concat([part for part in (before, rotary, after) if part.shape[1]], 1).reshape(tensor.shape)

    def inverse(self) -> Op:
        return Deinterleave(self.size, self.axis, self.start, self.stop)


@Op.register
class Deinterleave(Interleave, frozen=True):
    """In each head, turn neighbouring pairs into two halves: the reverse of `interleave`."""

    name = "deinterleave"
    factors: ClassVar[tuple[int, int]] = (-1, 2)

    def inverse(self) -> Op:
        return Interleave(self.size, self.axis, self.start, self.stop)


@Op.register
class Slice(BuiltinOp, frozen=True):
    """Keep a range of an axis, or one `index` without the axis. Negative positions count from the end."""

    name = "slice"
    axis: int = 0
    start: Integer | None = None
    stop: Integer | None = None
    step: Integer | None = None
    index: Integer | None = None

    def __post_init__(self) -> None:
        if (self.index is None) == (self.start is self.stop is self.step is None):
            raise ValueError("give either an index, or some of start, stop and step")

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        axis = axis_of(tensor, self.axis)
        size = tensor.shape[axis]
        start, stop, step, index = (
            None if given is None else context.integer(given)
            for given in (self.start, self.stop, self.step, self.index)
        )
        # Python would clip the range and hide a wrong size.
        if index == size or any(abs(position or 0) > size for position in (start, stop, index)):
            raise ValueError(f"axis {axis} has only {size} entries")
        return along(tensor, axis, slice(start, stop, step) if index is None else index)


@Op.register
class Pad(BuiltinOp, frozen=True):
    """Add zeros `before` and `after` along an axis, or after it until it has `size`."""

    name = "pad"
    axis: int = 0
    before: Integer = 0
    after: Integer = 0
    size: Integer | None = None

    def __post_init__(self) -> None:
        if self.size is not None and self.after != 0:
            raise ValueError("give either after or size")
        if self.size is None and self.before == self.after == 0:
            raise ValueError("give before, after or size")

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if self.size is not None:
            context.remember([tensor.shape[axis_of(tensor, self.axis)] for tensor in tensors])
        return super().apply_group(tensors, context)

    def apply(self, tensor: Tensor, context: Context) -> Tensor:
        axis, before = axis_of(tensor, self.axis), context.integer(self.before)
        after = context.integer(self.after if self.size is None else self.size)
        if self.size is not None:
            after -= before + tensor.shape[axis]
        if min(before, after) < 0:
            raise ValueError("padding cannot make it smaller")
        ends = [
            derived.zeros((*tensor.shape[:axis], n, *tensor.shape[axis + 1 :]), tensor.type) for n in (before, after)
        ]
        return derived.concat([ends[0]] * bool(before) + [tensor] + [ends[1]] * bool(after), axis)

    def inverse(self) -> Op:
        return _Unpad(self)


class _Unpad(BuiltinOp, frozen=True):
    name = "undo"
    pad: Pad

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if self.pad.size is not None and context.note is None:
            raise RecipeError(
                f"{context.name!r} has no record of its size before `pad`. State a `slice` as the rule's `inverse:`."
            )
        before, after = context.integer(self.pad.before), context.integer(self.pad.after)
        sizes = context.note or [tensor.shape[axis_of(tensor, self.pad.axis)] - before - after for tensor in tensors]
        if min(sizes) < 0:
            raise ValueError("it is smaller than the padding")
        slices = [Slice(self.pad.axis, before, before + size) for size in sizes]
        return [part.apply(tensor, context) for part, tensor in zip(slices, tensors, strict=True)]

    def __str__(self) -> str:
        return f"undo {self.pad}"
