"""Tensors grouped into layers, which are what inference pairs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod

from weightport.core.dtypes import Kind
from weightport.frameworks.conventions.forms import Leaf
from weightport.inference.layers import naming
from weightport.inference.layers.naming import Role
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor
from weightport.tracing.traces import Call, Weight

GATES = {"lstm": "ifgo", "gru": "rzn"}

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
class Cell:
    """How an LSTM or GRU cell stores its gates."""

    kind: str
    inputs: int
    hidden: int
    leaves: Mapping[str, Leaf]
    """What each of the layer's parts holds."""
    is_handwritten: bool

    @property
    def signature(self) -> tuple[str, int, int]:
        return self.kind, self.inputs, self.hidden

    @property
    def roles(self) -> set[str]:
        return {role for leaf in self.leaves.values() for terms in leaf.parts for role in terms}


@dataclass(frozen=True, eq=False)
class Layer:
    """A weight with its bias and statistics, a recurrent cell, or a tensor that stands alone."""

    name: str
    parts: Mapping[str, Part]
    """By role. Every layer has a "weight"."""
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
    class_key: str = ""
    """Equal for the layers of one class, which store their weights alike."""
    is_listed: bool = False
    """Whether it is one of a long flat list, such as `dense_17`."""
    taken_from: Layer | None = field(default=None, repr=False)
    """For a bias or statistic that is treated as a layer, the layer that it belongs to."""
    cell: Cell | None = None
    folded_norm: Call | None = None
    """The call of a BatchNorm whose tensors are among its parts, and that makes a weight and a bias of them."""

    @property
    def roles(self) -> set[str]:
        """Those that it can fill in another layer."""
        return {"weight", "bias"} if self.folded_norm else set(self.parts)

    @property
    def main(self) -> Part:
        return self.parts["weight"]

    @property
    def shape(self) -> Shape:
        return self.main.shape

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
        return naming.meanings(self.name)

    @cached_property
    def series(self) -> str:
        """The same for its repeats in other blocks. A number that ends its own name (fc1, fc2) marks no repeat."""
        parent = self.name if self.is_listed else naming.parent_of(self.name)
        return naming.unnumbered(parent) + self.name[len(parent) :]

    @cached_property
    def detached(self) -> dict[str, Layer]:
        """Its bias and statistics as layers of their own, for when the other side keeps them apart."""
        return {
            role: Layer(f"{self.name}.{role}", {"weight": part}, self.position, None, self.call, True, taken_from=self)
            for role, part in self.parts.items()
            if role in ("bias", "mean", "variance") and not self.folded_norm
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


def group(parts: Iterable[Part], cells: Iterable[Layer]) -> list[Layer]:
    """Gather tensors into layers by their names, in the order in which they come, after the `cells`."""
    named: dict[str, list[tuple[Role | None, Part]]] = {}
    for part in parts:
        name, role = naming.split_role(part.address)
        named.setdefault(name if role else part.address + "\0", []).append((role, part))
    layers = [*cells, *(layer for name, members in named.items() for layer in _layers(name, members))]
    counts = Counter(naming.unnumbered(layer.name) for layer in layers if len(naming.NUMBER.findall(layer.name)) == 1)
    return numbered(replace(layer, is_listed=counts[naming.unnumbered(layer.name)] > _LONG_LIST) for layer in layers)


def _layers(name: str, members: Sequence[tuple[Role | None, Part]]) -> list[Layer]:
    roles: dict[str, Part] = {role: part for role, part in members if role and part.is_float}
    main = roles.get("weight")
    if main and len(roles) == len(members) and all(_accompanies(part, main) for part in roles.values()):
        return [Layer(name, roles)]
    return [Layer(part.address, {"weight": part}, is_loose=True) for _, part in members]


def _accompanies(part: Part, main: Part) -> bool:
    return prod(main.shape) % (prod(part.shape) or 1) == 0


def words_of(layers: Iterable[Layer]) -> frozenset[str]:
    return frozenset().union(*(layer.words for layer in layers))


def numbered(layers: Iterable[Layer]) -> list[Layer]:
    return [replace(layer, position=position) for position, layer in enumerate(layers)]
