"""Ops written in einops notation. The size of a named axis comes from the tensor, from `sizes` or from a param."""

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from math import prod

import numpy as np

from weightport.core.errors import RecipeError
from weightport.recipes.context import Context
from weightport.recipes.ops.base import Integer, Op
from weightport.recipes.ops.checked import differing
from weightport.recipes.params import MissingParamError
from weightport.tensors.derived import Computed
from weightport.tensors.tensor import Tensor

Side = list[list[str]]  # For each axis of the tensor, the named axes that it is made of.

_REST = "\N{HORIZONTAL ELLIPSIS}"


@lru_cache(maxsize=1024)
def _parse(pattern: str) -> tuple[Side, Side]:
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    if pattern.count("->") != 1:
        raise ValueError(f"{pattern!r} needs one arrow, as in `out in -> in out`")
    # As a name, a number can be followed from one side to the other, which einops does not allow.
    named = re.sub(r"\b(?!1\b)([0-9]+)\b", r"size_\1", pattern)
    try:
        with warnings.catch_warnings(action="ignore"):  # `in` is a keyword, and the natural name for an axis.
            left, right = (ParsedExpression(side).composition for side in named.split("->"))
    except EinopsError as error:
        raise ValueError(f"{pattern!r} is malformed: {error}") from error
    return [*map(list, left)], [*map(list, right)]


def _names(side: Side) -> list[str]:
    return [name for group in side for name in group]


def _spelt_out(side: Side, rest: list[str]) -> Side:
    """The side with these axes in place of its `...`."""
    groups: Side = []
    for group in side:
        if group == [_REST]:
            groups += [[name] for name in rest]
        else:
            groups.append([name for item in group for name in (rest if item == _REST else [item])])
    return groups


def _solve(left: Side, shape: tuple[int, ...], sizes: dict[str, int], context: Context) -> None:
    """Complete `sizes` from the shape."""
    if len(left) != len(shape):
        raise ValueError(f"the pattern is for rank {len(left)}")
    for axis, (group, size) in enumerate(zip(left, shape, strict=True)):
        unknown = [name for name in group if name not in sizes]
        if len(unknown) > 1:
            raise _unknown(unknown, context)
        known = prod(sizes[name] for name in group if name in sizes)
        if unknown and known > 0 and size % known == 0:
            sizes[unknown[0]] = size // known
        elif unknown or known != size:
            stated = " * ".join(name.removeprefix("size_") for name in group if name in sizes) or "1"
            raise ValueError(f"axis {axis} has size {size}, which does not fit {stated} = {known}")


def _unknown(names: list[str], context: Context) -> RecipeError:
    for name in filter(context.environment.params.__contains__, names):
        context.environment.params(name)  # Raises, and says how to set it.
    return RecipeError(
        f"the size of {' or '.join(map(repr, names))} in {context.name!r} is not known. "
        "Declare a param of that name, or give it under `sizes:`."
    )


@Op.register
@dataclass(frozen=True)
class Rearrange(Op):
    """Split, reorder and merge axes, as in `(heads d) hidden -> heads hidden d`."""

    name = "rearrange"
    pattern: str
    sizes: dict[str, Integer] = field(default_factory=dict)

    def __post_init__(self) -> None:
        left, right = (set(_names(side)) for side in _parse(self.pattern))
        if odd := self._unpaired(left, right):
            raise ValueError(f"{min(odd).removeprefix('size_')!r} is on one side of {self.pattern!r} only")
        if odd := self.sizes.keys() - left - right:
            raise ValueError(f"{self.pattern!r} has no axis {min(odd)!r}")

    def _unpaired(self, left: set[str], right: set[str]) -> set[str]:
        return left ^ right

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        notes = context.note or [None] * len(tensors)
        solved = [self._solved(tensor, note, context) for tensor, note in zip(tensors, notes, strict=True)]
        # The inverse cannot see where merged axes meet. The last of each group follows from the others.
        merged = [{name: sizes[name] for group in right for name in group[:-1]} for _, right, sizes in solved]
        if any(merged) and context.step >= 0:
            context.remember(merged)
        return [self._move(tensor, *solution, context) for tensor, solution in zip(tensors, solved, strict=True)]

    def _solved(
        self, tensor: Tensor, noted: dict[str, int] | None, context: Context
    ) -> tuple[Side, Side, dict[str, int]]:
        left, right = _parse(self.pattern)
        if _REST in self.pattern.replace("...", _REST):
            count = (
                tensor.ndim - len(left) + 1 if [_REST] in left else sum(name[0] == _REST for name in noted or ()) + 1
            )
            rest = [f"{_REST}{position}" for position in range(count)]
            left, right = _spelt_out(left, rest), _spelt_out(right, rest)
        sizes = self._stated(_names(left) + _names(right), context, noted)
        _solve(left, tensor.shape, sizes, context)
        if unknown := [name for name in _names(right) if name not in sizes]:
            raise _unknown(unknown, context)
        return left, right, sizes

    def _stated(self, names: list[str], context: Context, noted: dict[str, int] | None) -> dict[str, int]:
        sizes = dict(noted or {})
        for name in names:
            if name in sizes:
                continue
            if name in self.sizes:
                # Sizes that were worked out from the old shape say nothing about the new one.
                if context.step >= 0 or not re.search(r"\b(shape|ndim)", str(self.sizes[name])):
                    sizes[name] = context.integer(self.sizes[name])
            elif name.startswith("size_") and name[5:].isdecimal():
                sizes[name] = int(name[5:])
            elif name in context.environment.params:
                with suppress(MissingParamError):  # The shape may tell.
                    sizes[name] = context.integer(name)
        return sizes

    def _move(self, tensor: Tensor, left: Side, right: Side, sizes: dict[str, int], context: Context) -> Tensor:
        old, new = _names(left), _names(right)
        moved = tensor.reshape([sizes[name] for name in old]).transpose(
            [old.index(name) for name in new if name in old]
        )
        if len(new) > len(old):
            moved = moved.reshape([sizes[name] if name in old else 1 for name in new])
            moved = moved.broadcast_to([sizes[name] for name in new])
        return moved.reshape([prod(sizes[name] for name in group) for group in right])

    def inverse(self) -> Op:
        return Rearrange(self._backwards(), self.sizes)

    def _backwards(self) -> str:
        return " -> ".join(side.strip() for side in reversed(self.pattern.split("->")))


@Op.register
@dataclass(frozen=True)
class Repeat(Rearrange):
    """Rearrange, with copies along the axes that are new, as in `(kv d) in -> (kv copies d) in`."""

    name = "repeat"

    def _unpaired(self, left: set[str], right: set[str]) -> set[str]:
        return left - right

    def inverse(self) -> Op:
        return _Unrepeat(self._backwards(), self.sizes)


@dataclass(frozen=True)
class _Unrepeat(Rearrange):
    name = "undo repeat"

    def _unpaired(self, left: set[str], right: set[str]) -> set[str]:
        return right - left

    def _move(self, tensor: Tensor, left: Side, right: Side, sizes: dict[str, int], context: Context) -> Tensor:
        copied = [name for name in _names(left) if name not in _names(right)]
        copies = super()._move(tensor, left, [copied, *right], sizes, context)
        return Computed(partial(_one_copy, context.name), [copies], copies.shape[1:], tensor.type)


def _one_copy(name: str, copies: np.ndarray) -> np.ndarray:
    if differing(copies, copies[:1]):
        raise RecipeError(
            f"The repeated parts of {name!r} are no longer equal, so `repeat` cannot be undone. "
            "State how to merge them with `inverse:` in the rule."
        )
    return copies[0]
