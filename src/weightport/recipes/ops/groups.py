"""Ops that join tensors or take them apart."""

from itertools import accumulate, pairwise
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from weightport.core.errors import RecipeError
from weightport.core.limits import MAX_TENSORS
from weightport.recipes.context import Context
from weightport.recipes.ops.base import BuiltinOp, Integer, Op, along, axis_of
from weightport.recipes.ops.checked import agreed
from weightport.recipes.patterns import MAX_SPELLINGS
from weightport.recipes.record import Memo
from weightport.tensors import derived
from weightport.tensors.tensor import Tensor


def _only(tensors: list[Tensor]) -> Tensor:
    if len(tensors) != 1:
        raise ValueError("it takes one tensor")
    return tensors[0]


@Op.register
class Concat(BuiltinOp, frozen=True):
    """Join a group along an axis. `sizes`, if given, are checked, and serve the inverse."""

    name = "concat"
    axis: int = 0
    sizes: list[Integer] | None = None

    def count(self, inputs: int, outputs: int) -> int:
        return 1

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if any(tensor.ndim != tensors[0].ndim for tensor in tensors):
            raise ValueError("their ranks differ; to join weights and biases apart, write {kind} for {weight,bias}")
        found = [tensor.shape[axis_of(tensor, self.axis)] for tensor in tensors]
        joined = derived.concat(tensors, self.axis)
        if not self.sizes:
            context.remember(found)
        else:
            context.tensors = [joined]  # `shape` in the sizes means the whole, as it does for split.
            if found != (wanted := _sizes(self.sizes, sum(found), context)):
                raise ValueError(f"the parts have the sizes {found}, not {wanted}")
        return [joined]

    def inverse(self) -> Op:
        return Split(self.axis, self.sizes)


@Op.register
class Split(BuiltinOp, frozen=True):
    """Cut an axis into one part for each name in `to`: equal parts, or of these `sizes`, one of which may be -1.

    `parts` gives the number of equal parts where they are joined again before they are named.
    """

    name = "split"
    axis: int = 0
    sizes: list[Integer] | None = None
    parts: Annotated[int, msgspec.Meta(ge=1, le=MAX_SPELLINGS)] | None = None

    def count(self, inputs: int, outputs: int) -> int:
        return len(self.sizes) if self.sizes else self.parts or outputs

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        tensor = _only(tensors)
        axis = axis_of(tensor, self.axis)
        total = tensor.shape[axis]
        if stated := self.sizes or context.note:
            sizes = _sizes(stated, total, context)
        elif total % context.outputs:
            raise ValueError(f"{total} does not divide into {context.outputs} equal parts; give `sizes`")
        else:
            sizes = [total // context.outputs] * context.outputs
            if context.step < 0:
                context.admit("the parts that were joined are taken to be equal; `sizes` in `concat` would settle it")
        return [along(tensor, axis, slice(*ends)) for ends in pairwise(accumulate(sizes, initial=0))]

    def inverse(self) -> Op:
        return Concat(self.axis, self.sizes)


def _sizes(stated: list[Integer], total: int, context: Context) -> list[int]:
    sizes = [context.integer(size) for size in stated]
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = total - sum(sizes) - 1
    if sum(sizes) != total or min(sizes) < 0:
        raise ValueError(f"the sizes {sizes} do not make up {total}")
    return sizes


@Op.register
class Stack(BuiltinOp, frozen=True):
    """Join a group on a new axis; or, with `over`, all matches that differ in that capture, which counts from 0.

    Stacks of different depths are refused unless `ragged`, since they mostly mean that a tensor is missing.
    """

    name = "stack"
    axis: int = 0
    over: str | None = None
    ragged: bool = False

    def count(self, inputs: int, outputs: int) -> int:
        return inputs if self.over else 1

    def gather(self, contexts: list[Context]) -> list[Context]:
        if self.over is None or not contexts:
            return contexts
        others = [name for name in contexts[0].captures if name != self.over]
        stacks: dict[tuple[object, ...], dict[int, Context]] = {}
        for context in contexts:
            captures = context.captures
            stacks.setdefault(tuple([captures[name] for name in others]), {})[captures[self.over]] = context
        deepest = max(map(max, stacks.values()))
        return [self._merged(stack, max(stack) if self.ragged else deepest) for stack in stacks.values()]

    def _merged(self, stack: dict[int, Context], last: int) -> Context:
        """One context whose tensors are those of the first member at every index, then the second's, and so on."""
        assert self.over is not None
        if len(stack) <= last:
            gap = next(index for index in range(last + 1) if index not in stack)
            advice = " If the stacks are meant to differ in depth, add `ragged: true`." if gap > max(stack) else ""
            raise RecipeError(f"the stack of {stack[min(stack)].name!r} has no tensor for {self.over}={gap}.{advice}")
        layers = [stack[index] for index in range(len(stack))]
        first, members = layers[0], range(len(layers[0].tensors))
        memo = first.memo
        if any(layer.memo != memo for layer in layers):
            memo = replace(memo, stacked={self.over: [layer.memo for layer in layers]})
        return replace(
            first,
            captures={name: value for name, value in first.captures.items() if name != self.over},
            tensors=[layer.tensors[member] for member in members for layer in layers],
            sources=[tuple(name for layer in layers for name in layer.sources[member]) for member in members],
            memo=memo,
        )

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        depth = len(tensors) // len(context.sources) if self.over else len(tensors)
        stacks = [tensors[start : start + depth] for start in range(0, len(tensors), depth)]
        return [derived.stack(stack, axis_of(stack[0], self.axis, extra=1)) for stack in stacks]

    def inverse(self) -> Op:
        return Unstack(self.axis, self.over)


@Op.register
class Unstack(BuiltinOp, frozen=True):
    """Take an axis apart: one entry for each name in `to`; or, with `over`, for each value of that new capture."""

    name = "unstack"
    axis: int = 0
    over: str | None = None

    def count(self, inputs: int, outputs: int) -> int:
        return inputs if self.over else outputs

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        tensor = _only(tensors)
        axis = axis_of(tensor, self.axis)
        if tensor.shape[axis] != context.outputs:
            raise ValueError(f"axis {axis} has {tensor.shape[axis]} entries for {context.outputs} names")
        return [along(tensor, axis, index) for index in range(context.outputs)]

    def transform(self, context: Context) -> list[Context]:
        if self.over is None:
            return super().transform(context)
        axes = [axis_of(tensor, self.axis) for tensor in context.tensors]
        depth, *others = {tensor.shape[axis] for tensor, axis in zip(context.tensors, axes, strict=True)}
        if others or not 0 < depth <= MAX_TENSORS:
            raise ValueError(f"axis {self.axis} must have one size in the group, from 1 to {MAX_TENSORS:,}")
        memos = context.memo.stacked.get(self.over) or [context.memo] * depth
        if len(memos) != depth:
            raise ValueError(f"it was stacked from {len(memos)} tensors")
        return [self._entry(context, axes, index, memo) for index, memo in enumerate(memos)]

    def _entry(self, whole: Context, axes: list[int], index: int, memo: Memo) -> Context:
        tensors = [along(tensor, axis, index) for tensor, axis in zip(whole.tensors, axes, strict=True)]
        captures = {**whole.captures, str(self.over): index}
        return Context(whole.environment, whole.where, captures, tensors, whole.sources, memo, whole.outputs)

    def inverse(self) -> Op:
        return Stack(self.axis, self.over, ragged=bool(self.over))


@Op.register
class Reorder(BuiltinOp, frozen=True):
    """Put the tensors of a group in this order, counting from 0."""

    name = "reorder"
    order: list[int]

    def count(self, inputs: int, outputs: int) -> int:
        if sorted(self.order) != list(range(inputs)):
            raise RecipeError(f"`{self}` must name each of the {inputs} tensors once, counting from 0.")
        return inputs

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        context.sources = [context.sources[position] for position in self.order]
        return [tensors[position] for position in self.order]

    def inverse(self) -> Op:
        return Reorder(sorted(range(len(self.order)), key=self.order.__getitem__))


class Only(BuiltinOp, frozen=True):
    """An op on some tensors of a group, counting from 0. A recipe writes it as that op's argument `only`."""

    op: Op
    members: list[int]

    def count(self, inputs: int, outputs: int) -> int:
        chosen = len(self.members)
        if getattr(self.op, "over", None) or isinstance(self.op, Stack) or self.op.count(chosen, 0) != chosen:
            raise RecipeError(f"`{self.op.name}` joins or parts tensors, so it cannot have `only`.")
        if inputs == 1 and self.members != [0]:
            raise RecipeError(f"`{self}` has one tensor to work on. To make a changed copy too, add a `read` rule.")
        if len(set(self.members).intersection(range(inputs))) != chosen or not chosen:
            raise RecipeError(f"in `{self}`, `only` must list some of the {inputs} tensors, counting from 0.")
        return inputs

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        chosen = [tensors[member] for member in self.members]
        part = replace(context, tensors=chosen, sources=[context.sources[member] for member in self.members])
        changed = dict(zip(self.members, self.op.apply_group(chosen, part), strict=True))
        context.memo = part.memo
        return [changed.get(member, tensor) for member, tensor in enumerate(tensors)]

    def inverse(self) -> Op:
        return Only(self.op.inverse(), self.members)

    def written(self) -> dict[str, Any]:
        return {self.op.name: {**self.op.arguments(), "only": self.members}}


class Tie(BuiltinOp, frozen=True):
    """Give one tensor several names. A rule does this by itself when `to` has more names than there are tensors."""

    name = "tie"

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        return tensors * context.outputs

    def inverse(self) -> Op:
        return _Untie()


class _Untie(BuiltinOp, frozen=True):
    name = "undo tie"

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        names = [names[0] for names in context.sources]
        return [agreed(tensors, names, "They were tied; to keep both, convert them with a rule each.")]
