"""Taking tensors by name, for loaders written by hand."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weightport.core.errors import LoadError, MissingTensorError
from weightport.core.names import closest, natural_key
from weightport.tensors.casts import cast
from weightport.tensors.tensor import Tensor


class Reader:
    """Hands out each tensor once, and remembers which nobody took."""

    def __init__(self, tensors: Mapping[str, Tensor], origin: str) -> None:
        self._tensors, self._origin = tensors, origin
        self._left = dict(tensors)

    def take(
        self, *names: str, ndim: int | None = None, shape: Sequence[int] | None = None, dtype: Any = None
    ) -> np.ndarray:
        """The values under whichever of `names` exists. A tensor that is refused counts as not taken."""
        if not names or not all(isinstance(name, str) for name in names):
            raise LoadError('take needs one name or several, each as text: take("head.weight", "head.0.weight").')
        present = [name for name in dict.fromkeys(names) if name in self._left]
        if not present:
            raise self._absent(names)
        if len(present) > 1:
            raise LoadError(f"{self._origin} has both {present[0]!r} and {present[1]!r}. Take the one that you mean.")
        name = present[0]
        tensor = self._left[name]
        found = f"{self._origin}: {name!r} has the shape {list(tensor.shape)}"
        if ndim is not None and tensor.ndim != ndim:
            raise LoadError(f"{found}, of rank {tensor.ndim}, but rank {ndim} was expected.")
        if shape is not None and tensor.shape != tuple(shape):
            raise LoadError(f"{found}, but {list(shape)} was expected.")
        values = (tensor if dtype is None else cast(tensor, dtype, name)).numpy()
        del self._left[name]
        return values

    def _absent(self, names: Sequence[str]) -> MissingTensorError:
        if taken := [name for name in names if name in self._tensors]:
            return MissingTensorError(f"{self._origin}: {taken[0]!r} was already taken.")
        near = closest(names[0], self._left)
        advice = f" Did you mean {near!r}?" if near else ""
        return MissingTensorError(f"{self._origin}: tensor {' or '.join(map(repr, names))} not found.{advice}")

    def remaining(self) -> list[str]:
        """The names that were not taken, in natural order."""
        return sorted(self._left, key=natural_key)

    def __contains__(self, name: object) -> bool:
        return name in self._left

    def __len__(self) -> int:
        return len(self._left)
