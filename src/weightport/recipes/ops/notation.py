"""einops notation, worked out for one shape."""

import re
import warnings
from collections.abc import Iterable
from functools import cached_property, lru_cache
from math import prod

from msgspec import Struct

from weightport.tensors.tensor import Tensor

Side = list[list[str]]  # For each axis of the tensor, the named axes that it is made of.

_REST = "\N{HORIZONTAL ELLIPSIS}"
_NUMBERED = "numbered_"


class _Spread(list[str]):
    """`...` outside brackets, which stands for several axes of the tensor."""


class UnknownSizeError(ValueError):
    """Its arguments are the axes whose sizes neither the shape nor the recipe gives."""


class Layout(Struct, frozen=True, dict=True):
    """Both sides of a pattern, with the size of every axis."""

    left: Side
    right: Side
    sizes: dict[str, int]

    @cached_property
    def seams(self) -> dict[str, int]:
        """The sizes that the result's shape does not show. The last of each merged group follows from the others."""
        return {name: self.sizes[name] for group in self.right for name in group[:-1]}

    @cached_property
    def _moves(self) -> tuple[tuple[int, ...], ...]:
        old, new = names_in(self.left), names_in(self.right)
        return (
            tuple(self.sizes[name] for name in old),
            tuple(old.index(name) for name in new if name in old),
            tuple(self.sizes[name] if name in old else 1 for name in new),
            tuple(self.sizes[name] for name in new),
            tuple(prod(self.sizes[name] for name in group) for group in self.right),
        )

    def apply(self, tensor: Tensor) -> Tensor:
        split, order, once, repeated, merged = self._moves
        moved = (tensor if tensor.shape == split else tensor.reshape(split)).transpose(order)
        if once != repeated:
            moved = moved.reshape(once).broadcast_to(repeated)
        return moved if moved.shape == merged else moved.reshape(merged)


@lru_cache(maxsize=1024)
def sides(pattern: str) -> tuple[Side, Side]:
    from einops import EinopsError
    from einops.parsing import ParsedExpression

    if pattern.count("->") != 1:
        raise ValueError(f"{pattern!r} needs one arrow, as in `out in -> in out`")
    # As a name, a number can be followed from one side to the other, which einops does not allow.
    named = re.sub(r"\b(?!1\b)([0-9]+)\b", rf"{_NUMBERED}\1", pattern)
    try:
        with warnings.catch_warnings(action="ignore"):  # `in` is a keyword, and the natural name for an axis.
            left, right = (ParsedExpression(side).composition for side in named.split("->"))
    except EinopsError as error:
        raise ValueError(f"{pattern!r} is malformed: {as_written(str(error))}") from error
    return _side(left), _side(right)


def _side(composition: list[list[str] | str]) -> Side:
    return [group if isinstance(group, list) else _Spread([group]) for group in composition]


def names_in(side: Iterable[list[str]]) -> list[str]:
    return [name for group in side for name in group]


def as_written(text: str) -> str:
    return text.replace(_NUMBERED, "").replace(_REST, "...")


@lru_cache(maxsize=1024)  # A model has few shapes and many tensors.
def solve(pattern: str, shape: tuple[int, ...], stated: tuple[tuple[str, int], ...]) -> Layout:
    left, right = sides(pattern)
    sizes = {name: int(as_written(name)) for name in names_in(left + right) if as_written(name).isdecimal()}
    sizes.update(stated)
    count = len(shape) - len(left) + 1 if _Spread in map(type, left) else sum(name[0] == _REST for name in sizes) + 1
    rest = [f"{_REST}{position}" for position in range(count)]
    left, right = _spelt_out(left, rest), _spelt_out(right, rest)
    if len(left) != len(shape):
        raise ValueError(f"the pattern is for rank {len(left)}")
    for axis, (group, size) in enumerate(zip(left, shape, strict=True)):
        _solve_axis(axis, group, size, sizes)
    if unknown := [name for name in names_in(right) if name not in sizes]:
        raise UnknownSizeError(*unknown)
    return Layout(left, right, sizes)


def _spelt_out(side: Side, rest: list[str]) -> Side:
    """The side with these axes in place of its `...`."""
    groups: Side = []
    for group in side:
        if isinstance(group, _Spread):
            groups += [[name] for name in rest]
        else:
            groups.append([name for item in group for name in (rest if item == _REST else [item])])
    return groups


def _solve_axis(axis: int, group: list[str], size: int, sizes: dict[str, int]) -> None:
    unknown = [name for name in group if name not in sizes]
    if len(unknown) > 1:
        raise UnknownSizeError(*unknown)
    known = prod(sizes[name] for name in group if name in sizes)
    if unknown and known > 0 and size % known == 0:
        sizes[unknown[0]] = size // known
    elif unknown or known != size:
        stated = as_written(" * ".join(name for name in group if name in sizes))
        needed = f"{stated} = {known}" if stated and stated != str(known) else known
        raise ValueError(f"axis {axis} has size {size}, which is not {'a multiple of ' * bool(unknown)}{needed}")
