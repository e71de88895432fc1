"""One application of one rule, and the small ops that every kind of match needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from weightport.inference.layers.layer import Part
from weightport.tensors.regions import Shape

Op = str | dict[str, Any]
"""An op as a recipe writes it."""

_FIRST_ARGUMENTS = {"rearrange": "pattern", "reshape": "shape", "transpose": "axes", "flip": "axes", "shift": "by"}


@dataclass(frozen=True)
class Link:
    sources: tuple[Part, ...]
    targets: tuple[Part, ...]
    ops: list[Op] = field(hash=False)


def zeros(shape: Shape) -> list[Op]:
    return [{"init": {"kind": "zeros", "shape": list(shape)}}]


def reshaped(source: Part, target: Part) -> list[Op]:
    return [{"reshape": list(target.shape)}] if source.shape != target.shape else []


def only(op: Op, members: Sequence[int], count: int) -> Op:
    """An op that applies to just these members of a group of `count`."""
    if len(members) == count:
        return op
    name, arguments = (op, {}) if isinstance(op, str) else next(iter(op.items()))
    named = arguments if isinstance(arguments, dict) else {_FIRST_ARGUMENTS[name]: arguments}
    return {name: {**named, "only": list(members)}}


def for_each(members: Sequence[list[Op]]) -> list[Op]:
    """The ops that give each member of a group its own."""
    ops = []
    for step in range(max(map(len, members))):
        users: dict[str, tuple[Op, list[int]]] = {}
        for member, own in enumerate(members):
            if step < len(own):
                users.setdefault(repr(own[step]), (own[step], []))[1].append(member)
        ops += [only(op, chosen, len(members)) for op, chosen in users.values()]
    return ops
