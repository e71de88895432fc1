"""The ways to bring a tensor of one shape into another by moving whole axes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, permutations
from math import prod
from operator import mul
from typing import Any

from weightport.inference.matches.links import Op
from weightport.tensors.regions import Shape

_MOST_AXES = 5


@dataclass(frozen=True)
class Arrangement:
    """Reshape `source` to `split`, reverse the axes `flipped`, put the axes in `order`, and reshape to `target`."""

    source: Shape
    target: Shape
    split: Shape
    order: Shape
    flipped: Shape = ()
    letters: str = ""
    """A letter for each axis of `split`, if they have names."""

    @property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """The length and stride of each loop that reads the source. Equal for arrangements with equal results."""
        runs: list[tuple[int, int]] = []
        for axis in self.order:
            length, stride = self.split[axis], prod(self.split[axis + 1 :])
            if runs and runs[-1][1] == length * stride:
                runs[-1] = (runs[-1][0] * length, stride)
            elif length != 1:
                runs.append((length, stride))
        return tuple(runs)

    @property
    def transposes(self) -> bool:
        return len(self.runs) > 1

    def keeps_apart(self, count: int) -> bool:
        """Whether each of so many equal blocks of the source stays in its place."""
        return all(length * stride == prod(self.source) and not length % count for length, stride in self.runs[:1])

    def ops(self) -> list[Op]:
        ops: list[Op] = [{"reshape": list(self.split)}] if self.split != self.source else []
        if self.flipped:
            ops.append({"flip": list(self.flipped)})
        if self.order == (1, 0):
            ops.append("transpose")
        elif self.order != tuple(sorted(self.order)):
            before, after = " ".join(self.letters), " ".join(self.letters[axis : axis + 1] for axis in self.order)
            ops.append({"rearrange": f"{before} -> {after}"} if self.letters else {"transpose": list(self.order)})
        if tuple(self.split[axis] for axis in self.order) != self.target:
            ops.append({"reshape": list(self.target)})
        return ops


@lru_cache(maxsize=4096)
def arrangements(source: Shape, target: Shape, source_axes: str = "", target_axes: str = "") -> tuple[Arrangement, ...]:
    """Every distinct arrangement, the likeliest first. Axes have letters as in `Layer.axes`."""
    if prod(source) != prod(target):
        return ()
    letters = source_axes.lower() if len(source_axes) == len(source) else ""
    by_letters = tuple(map(letters.find, target_axes.lower())) if len(source) == len(target) else ()
    expects_transpose = bool(source_axes and target_axes) and source_axes.startswith("o") != target_axes.startswith("o")

    def surprise(found: Arrangement) -> tuple[bool, bool, int]:
        is_expected = found.split == source and found.order == by_letters
        return not is_expected, found.transposes != expects_transpose, len(found.runs)

    distinct: dict[Any, Arrangement] = {}
    for found in sorted(_fitting(source, target, letters), key=surprise):
        distinct.setdefault(found.runs, found)
    plain = list(distinct.values())
    kernel = tuple(axis for axis, letter in enumerate(letters) if letter not in "oi" and source[axis] > 1)
    flipped = [replace(found, flipped=kernel) for found in plain if kernel and found.split == source]
    expects_flip = source_axes.islower() != target_axes.islower() and bool(target_axes)
    return (*flipped[:1], *plain, *flipped[1:]) if expects_flip else (*plain, *flipped)


def _fitting(source: Shape, target: Shape, letters: str) -> Iterator[Arrangement]:
    for order in _orders(len(source)):
        moved = tuple(source[axis] for axis in order)
        if _refines(moved, target) or _refines(target, moved):
            yield Arrangement(source, target, source, order, letters=letters)
    for order in _orders(len(target)):
        split = tuple(target[axis] for axis in order)
        if _refines(split, source):
            yield Arrangement(source, target, split, tuple(order.index(axis) for axis in range(len(order))))


def _orders(rank: int) -> Iterator[Shape]:
    return permutations(range(rank)) if rank <= _MOST_AXES else iter([tuple(range(rank))])


def _refines(fine: Shape, coarse: Shape) -> bool:
    """Whether multiplying neighbouring axes of `fine` gives `coarse`."""
    return set(accumulate(coarse, mul)) <= {1, *accumulate(fine, mul)}
