"""Finds the tensors that stack repeated layers, and cuts them into slices."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod

from weightport.inference.layers import naming
from weightport.inference.layers.layer import Part
from weightport.tracing.traces import Weight


def unstacked(parts: Sequence[Part], others: Sequence[Part]) -> list[Part]:
    """Cut into slices the tensors that hold, along their first axis, what the other side keeps in numbered layers."""
    depths, sizes = _repeat_counts(others), {prod(other.shape) for other in others}
    matrices = {tuple(sorted(other.shape)) for other in others if len(other.shape) > 1}
    beneath: dict[str, list[Part]] = {}
    for part in parts:
        for prefix in _prefixes(part):
            beneath.setdefault(prefix, []).append(part)

    def is_stack(members: Sequence[Part]) -> bool:
        whole = [member for member in members if not member.weight.index]
        leading = {member.shape[:1] for member in whole}
        if cut := Counter(member.weight.name for member in members if member.weight.index):
            return leading == {
                (count,) for count in cut.values()
            }  # The run has shown that their neighbours are stacks.
        largest = max((member.shape for member in whole), key=prod)
        has_twin = prod(largest) in sizes or any(tuple(sorted(member.shape)) in matrices for member in whole)
        return len(leading) == 1 and len(largest) > 2 and largest[0] in depths and not has_twin

    stacks = {prefix for prefix, members in beneath.items() if is_stack(members)}
    result = []
    for part in parts:
        stack = next((prefix for prefix in _prefixes(part) if prefix in stacks and not part.weight.index), None)
        result += [part] if stack is None else [_slice(part, stack, index) for index in range(part.shape[0])]
    return result


def _prefixes(part: Part) -> list[str]:
    address = part.address.split(".", sum(place is not None for place in part.weight.index))[-1]
    return ["", *(address[: separator.start()] for separator in re.finditer(r"[./]", address)), address]


def _slice(part: Part, prefix: str, index: int) -> Part:
    above = naming.parent_of(prefix) if prefix == part.address else prefix
    address = f"{above}.{index}.{part.address[len(above) :].lstrip('./')}".removeprefix(".")
    return Part(Weight(part.weight.name, (index,)), part.shape[1:], address, part.kind)


def _repeat_counts(parts: Iterable[Part]) -> set[int]:
    """How many values each number in the names takes."""
    places = {
        (part.address[: number.start()], number[0]) for part in parts for number in naming.NUMBER.finditer(part.address)
    }
    return set(Counter(prefix for prefix, _ in places).values()) - {1}
