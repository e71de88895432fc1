"""Ops written in einops notation. The size of a named axis comes from the tensor, from `sizes` or from a param."""

from contextlib import suppress
from functools import cached_property

from msgspec import field
from msgspec.structs import replace

from weightport.core.errors import RecipeError
from weightport.core.limits import MAX_TENSORS
from weightport.recipes.context import TENSOR_FACTS, Context
from weightport.recipes.expressions import parse_expression
from weightport.recipes.ops.base import BuiltinOp, Integer, Op
from weightport.recipes.ops.checked import agreed
from weightport.recipes.ops.notation import Layout, UnknownSizeError, as_written, names_in, sides, solve
from weightport.recipes.params import MissingParamError
from weightport.tensors.tensor import Tensor


@Op.register
class Rearrange(BuiltinOp, frozen=True, dict=True):
    """Split, reorder and merge axes, as in `(heads d) hidden -> heads hidden d`."""

    name = "rearrange"
    pattern: str
    sizes: dict[str, Integer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        left, right = (set(names_in(side)) for side in sides(self.pattern))
        if odd := self._unpaired(left, right):
            raise ValueError(f"{as_written(min(odd))!r} is on one side of {self.pattern!r} only; spaces part the axes")
        if odd := self.sizes.keys() - left - right:
            raise ValueError(f"{self.pattern!r} has no axis {min(odd)!r}")

    def _unpaired(self, left: set[str], right: set[str]) -> set[str]:
        return left ^ right

    @cached_property
    def axes(self) -> list[str]:
        left, right = sides(self.pattern)
        return sorted(set(names_in(left + right)))

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        seams, moved = [], []
        for tensor, noted in zip(tensors, context.note or [{}] * len(tensors), strict=True):
            layout = self._layout(tensor, noted, context)
            seams.append(layout.seams)
            moved.append(self._move(tensor, layout, context))
        if any(seams):
            context.remember(seams)
        return moved

    def _layout(self, tensor: Tensor, noted: dict[str, int], context: Context) -> Layout:
        params, sizes = context.environment.params, dict(noted)
        for name in self.axes:
            if name in self.sizes and name not in noted:
                sizes[name] = context.integer(self.sizes[name])
            elif name in params.declared and name not in noted:
                with suppress(MissingParamError):  # The shape may tell.
                    sizes[name] = context.integer(name)
        try:
            return solve(self.pattern, tensor.shape, tuple(sizes.items()))
        except UnknownSizeError as error:
            for name in filter(params.declared.__contains__, error.args):
                params(name)  # Raises, and says how to set it.
            raise RecipeError(
                f"`{self}` needs the size of {as_written(' or '.join(error.args))} for {context.name!r}. "
                "Declare a param of that name, or give it under `sizes:`."
            ) from error

    def _move(self, tensor: Tensor, layout: Layout, context: Context) -> Tensor:
        return layout.apply(tensor)

    def inverse(self) -> Op:
        return Rearrange(*self._backwards())

    def _backwards(self) -> tuple[str, dict[str, Integer]]:
        pattern = " -> ".join(side.strip() for side in reversed(self.pattern.split("->")))
        # A size that was worked out from the old shape would come out wrong from the new one.
        kept = (name for name, size in self.sizes.items() if parse_expression(str(size)).names.isdisjoint(TENSOR_FACTS))
        return pattern, {name: self.sizes[name] for name in kept}


@Op.register
class Repeat(Rearrange, frozen=True):
    """Rearrange, with copies along the axes that are new, as in `(kv d) in -> (kv copies d) in`."""

    name = "repeat"

    def _unpaired(self, left: set[str], right: set[str]) -> set[str]:
        return left - right

    def inverse(self) -> Op:
        return _Unrepeat(*self._backwards())


class _Unrepeat(Rearrange, frozen=True):
    name = "undo repeat"

    def _unpaired(self, left: set[str], right: set[str]) -> set[str]:
        return right - left

    def _move(self, tensor: Tensor, layout: Layout, context: Context) -> Tensor:
        copied = [name for name in names_in(layout.left) if name not in names_in(layout.right)]
        copies = replace(layout, right=[copied, *layout.right]).apply(tensor)
        if not 0 < len(copies) <= MAX_TENSORS:
            raise ValueError(f"it must hold from 1 to {MAX_TENSORS:,} copies")
        names = [f"{context.name}[{index}]" for index in range(len(copies))]
        advice = "The repeated parts are no longer equal; state how to merge them with `inverse:` in the rule."
        return agreed(list(copies), names, advice)
