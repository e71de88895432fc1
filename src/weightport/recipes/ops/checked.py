"""Tensors whose values are checked as they are read, since a plan sees only headers."""

from collections.abc import Sequence

import numpy as np

from weightport.core.errors import RecipeError
from weightport.tensors.derived import Computed, Elementwise
from weightport.tensors.tensor import Tensor


class Checked(Elementwise):
    """An elementwise function that may refuse its values."""

    __slots__ = ()

    @property
    def fallible(self) -> bool:
        return True


class CheckedWhole(Computed):
    """A function of whole tensors that may refuse their values."""

    __slots__ = ()

    @property
    def fallible(self) -> bool:
        return True


def agreed(tensors: Sequence[Tensor], names: Sequence[str], advice: str) -> Tensor:
    """The one value that all these tensors must hold."""
    first = tensors[0]

    def refuse(position: int, how: str) -> RecipeError:
        return RecipeError(f"{names[position]!r} should be a copy of {names[0]!r}, but their {how} differ. {advice}")

    def check(*blocks: np.ndarray) -> np.ndarray:
        bits = f"u{first.type.itemsize}" if first.type.itemsize <= 8 else f"V{first.type.itemsize}"
        for position in range(1, len(blocks)):
            if np.any(blocks[0].view(bits) != blocks[position].view(bits)):
                raise refuse(position, "values")
        return blocks[0]

    for position, tensor in enumerate(tensors):
        if (tensor.shape, tensor.type) != (first.shape, first.type):
            raise refuse(position, "shapes or dtypes")
    return first if all(tensor is first for tensor in tensors) else Checked(check, tensors, first.type)
