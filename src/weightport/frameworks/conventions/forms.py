"""A layer's weights as *roles* common to all frameworks, and the leaves in which one framework keeps those.

A role is one matrix or vector. Matrices have the axes `o i k`: outputs, inputs (of one group) and any kernel axes.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from weightport.core.dtypes import DType
from weightport.tensors.derived import Computed, concat
from weightport.tensors.regions import Shape, squeezed
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

Roles = dict[str, Tensor]


class Misfit(ValueError):
    """A tensor cannot be the leaf that its name suggests."""


@dataclass(frozen=True)
class Layer:
    """What a live layer shows about itself, and its weights alone do not."""

    form: str = ""
    """The name of a form, "custom" for a layer written by hand, or "random_state"."""
    groups: int = 1
    momentum: float | None = None


@dataclass(frozen=True)
class Leaf:
    """A stored array: some roles, one after another along `o`. In `roles`, `a+b` is a sum.

    `axes` is their stored order. A capital is an axis stored as several, such as heads and their size; `o1` is a vector
    followed by axes of size 1. With no `axes`, the leaf keeps its shape apart from axes of size 1.
    """

    name: str
    roles: str
    axes: str = ""
    flipped: bool = False
    """Whether the kernel axes run backwards, compared with torch."""

    @cached_property
    def parts(self) -> list[list[str]]:
        return [part.split("+") for part in self.roles.split()]

    @property
    def is_matrix(self) -> bool:
        return "i" in self.axes.lower()

    def decode(self, stored: Mapping[str, Tensor], layer: Layer) -> Roles:
        """The roles in this leaf. A sum goes to its first role."""
        tensor = self._plain(stored[self.name], layer)
        pieces = split(tensor, len(self.parts))
        return {terms[0]: piece for terms, piece in zip(self.parts, pieces, strict=True)}

    def encode(self, roles: Roles, shape: Shape, type: DType, layer: Layer) -> Tensor | None:
        """This leaf for a slot of that shape and type, or None if its roles are not there."""
        joined = self.join(roles)
        return None if joined is None else self._stored(joined, shape, layer)

    def join(self, roles: Roles) -> Tensor | None:
        parts = [[roles[role] for role in terms if role in roles] for terms in self.parts]
        return concat([add(terms) for terms in parts]) if all(parts) else None

    def _order(self, rank: int) -> list[int]:
        if rank < 2 or (rank > 2) != ("k" in self.axes):
            raise Misfit
        positions = {"o": [0], "i": [1], "k": list(range(2, rank))}
        return [position for axis in self.axes.lower() for position in positions[axis]]

    def _plain(self, tensor: Tensor, layer: Layer) -> Tensor:
        if not self.is_matrix:
            if self.axes and (tensor.ndim == 1) != (self.axes == "o"):
                raise Misfit
            return tensor.reshape(-1 if self.axes else squeezed(tensor.shape) or 1)
        if not self.axes.islower():
            if tensor.ndim < 3:
                raise Misfit
            tensor = tensor.reshape((-1, tensor.shape[-1]) if self.axes[0].isupper() else (tensor.shape[0], -1))
        order = self._order(tensor.ndim)
        return self._flip(tensor.transpose([order.index(axis) for axis in range(tensor.ndim)]))

    def _stored(self, tensor: Tensor, shape: Shape, layer: Layer) -> Tensor:
        if not self.is_matrix:
            fits = tensor.size == prod(shape) if self.axes else squeezed(tensor.shape) == squeezed(shape)
            return tensor.reshape(shape) if fits else tensor
        tensor = self._flip(tensor).transpose(self._order(tensor.ndim))
        if self.axes.islower():
            return tensor
        kept = -1 if self.axes[0].isupper() else 0
        if len(shape) < 3:
            raise Misfit
        return tensor.reshape(shape) if (tensor.size, tensor.shape[kept]) == (prod(shape), shape[kept]) else tensor

    def _flip(self, tensor: Tensor) -> Tensor:
        return tensor.flip(*range(2, tensor.ndim)) if self.flipped else tensor


@dataclass(frozen=True)
class Form:
    """One way to store one kind of layer. A layer has some of these leaves, seldom all."""

    name: str
    kind: str
    leaves: Sequence[Leaf]

    @cached_property
    def leaf_names(self) -> set[str]:
        return {leaf.name for leaf in self.leaves}

    @cached_property
    def matrices(self) -> set[str]:
        """The roles without which there is no such layer."""
        return {terms[0] for leaf in self.leaves if leaf.is_matrix for terms in leaf.parts}

    def decode(self, stored: Mapping[str, Tensor], layer: Layer) -> dict[str, Roles]:
        """The roles in each stored leaf."""
        decoded = {leaf.name: leaf.decode(stored, layer) for leaf in self.leaves if leaf.name in stored}
        roles = {role: tensor for found in decoded.values() for role, tensor in found.items()}
        is_square = all(tensor.shape[0] == tensor.shape[1] for role, tensor in roles.items() if role.startswith("h."))
        if not (self.matrices <= roles.keys() and is_square):
            raise Misfit
        if "bias" in roles and roles["weight"].shape[0] != roles["bias"].size:
            raise Misfit
        return decoded


def split(tensor: Tensor, count: int) -> list[Tensor]:
    if count < 1 or tensor.shape[0] % count:
        raise Misfit
    size = tensor.shape[0] // count
    return [tensor] if count == 1 else [tensor[i * size : (i + 1) * size] for i in range(count)]


def add(terms: Sequence[Tensor]) -> Tensor:
    first = terms[0]
    if len(terms) == 1:
        return first
    if any(term.shape != first.shape for term in terms):
        raise Misfit
    return Computed(lambda *arrays: sum(array.astype(np.float64) for array in arrays), terms, first.shape, first.type)


def constant(value: float, shape: Shape, type: DType) -> Tensor:
    return InMemory(np.full(shape, value, type.numpy))
