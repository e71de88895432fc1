"""Tensors grouped into layers, which are what inference pairs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from weightport.core.dtypes import Kind
from weightport.inference import words
from weightport.inference.words import Role
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor
from weightport.tracing.traces import Call, Weight

_LONG_LIST = 8
_COLLECTION = re.compile(r"(^|(?<=\.))(params|batch_stats)\.")


@dataclass(frozen=True, eq=False)
class Part:
    """One use of a stored tensor, or of one slice of a stack. A tied source tensor has a part for each use."""

    weight: Weight
    shape: Shape
    address: str
    """Its name as its model's code has it: with no collection, and with a slice's number."""
    kind: Kind

    @classmethod
    def stored(cls, name: str, tensor: Tensor) -> Part:
        return cls(Weight(name), tensor.shape, _COLLECTION.sub("", name), tensor.type.kind)

    @property
    def is_float(self) -> bool:
        return self.kind == "float"


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight with its bias and statistics, or a tensor that stands alone."""

    name: str
    parts: Mapping[Role, Part]
    position: int = 0
    """Its place in the run or, without one, in the declaration."""
    kind: str | None = None
    call: Call | None = None
    """The call that uses it."""
    is_loose: bool = False
    """Whether its call does more than apply it, so that the call's input and output are not its own."""
    axes: str = ""
    """A letter for each axis of its weight, if their use is known: o for outputs, i for inputs.

    Kernel axes that run backwards are in upper case.
    """
    sort: str = ""
    """Equal for the layers of one class, which store their weights alike."""
    is_listed: bool = False
    """Whether it is one of a long flat list, such as `dense_17`."""
    home: Layer | None = field(default=None, repr=False)
    """The layer that it was taken out of."""

    @property
    def lead(self) -> Part:
        return self.parts["weight"]

    @property
    def shape(self) -> Shape:
        return self.lead.shape

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def rank(self) -> int:
        return sum(length != 1 for length in self.shape)

    @cached_property
    def depth(self) -> int:
        """How many axes its weight has once those for heads are merged."""
        return len(self.shape) if len(self.axes) > 2 else max(min(self.rank, 2), 1)

    @property
    def output_axis(self) -> int:
        return -1 if self.axes.endswith("o") and self.depth > 1 else 0

    @cached_property
    def words(self) -> frozenset[str]:
        return words.meanings(self.name)

    @cached_property
    def series(self) -> str:
        """The same for its repeats in other blocks. A number that ends its own name (fc1, fc2) marks no repeat."""
        parent = self.name if self.is_listed else words.parent_of(self.name)
        return words.unnumbered(parent) + self.name[len(parent) :]

    @cached_property
    def singles(self) -> dict[Role, Layer]:
        """Its bias and statistics as layers of their own, for when the other side keeps them apart."""
        return {
            role: Layer(f"{self.name}.{role}", {"weight": part}, self.position, None, self.call, True, home=self)
            for role, part in self.parts.items()
            if role in ("bias", "mean", "variance")
        }

    @property
    def is_table(self) -> bool:
        return self.rank > 1 and (self.kind == "embedding" or "embedding" in self.words)

    def is_within(self, other: Layer) -> bool:
        """Whether it is used by the other's call or directly beneath it."""
        owner = other.call.index if other.call else None
        return self.call is not None and owner in (self.call.index, self.call.parent)

    def __repr__(self) -> str:
        return f"Layer({self.name}, {list(self.shape)})"


def group(parts: Iterable[Part]) -> list[Layer]:
    """Gather tensors into layers by their names, in the order in which they come."""
    named: dict[str, list[tuple[Role | None, Part]]] = {}
    for part in parts:
        name, role = words.split_role(part.address)
        named.setdefault(name if role else part.address + "\0", []).append((role, part))
    layers = [layer for name, members in named.items() for layer in _layers(name, members)]
    counts = Counter(words.unnumbered(layer.name) for layer in layers if len(words.NUMBER.findall(layer.name)) == 1)
    return numbered(replace(layer, is_listed=counts[words.unnumbered(layer.name)] > _LONG_LIST) for layer in layers)


def _layers(name: str, members: Sequence[tuple[Role | None, Part]]) -> list[Layer]:
    roles = {role: part for role, part in members if role and part.is_float}
    lead = roles.get("weight")
    if lead and len(roles) == len(members) and all(_accompanies(part, lead) for part in roles.values()):
        return [Layer(name, roles)]
    return [Layer(part.address, {"weight": part}, is_loose=True) for _, part in members]


def _accompanies(part: Part, lead: Part) -> bool:
    return prod(lead.shape) % (prod(part.shape) or 1) == 0


def words_of(layers: Iterable[Layer]) -> frozenset[str]:
    return frozenset().union(*(layer.words for layer in layers))


def numbered(layers: Iterable[Layer]) -> list[Layer]:
    return [replace(layer, position=position) for position, layer in enumerate(layers)]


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
    above = words.parent_of(prefix) if prefix == part.address else prefix
    address = f"{above}.{index}.{part.address[len(above) :].lstrip('./')}".removeprefix(".")
    return Part(Weight(part.weight.name, (index,)), part.shape[1:], address, part.kind)


def _repeat_counts(parts: Iterable[Part]) -> set[int]:
    """How many values each number in the names takes."""
    places = {
        (part.address[: number.start()], number[0]) for part in parts for number in words.NUMBER.finditer(part.address)
    }
    return set(Counter(prefix for prefix, _ in places).values()) - {1}
