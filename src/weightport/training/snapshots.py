"""A copy of a state that training can no longer change, for a save in the background."""

from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from weightport.frameworks.shards import Sharded
from weightport.tensors.reading import fill
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.training.capture import Captured, is_partial

_ALIGNMENT = 64


class Snapshots:
    """Copies states into one block of memory, which is reused because fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def take(self, captured: Captured) -> Captured:
        """The copy is valid until the next one is taken."""
        tensors = captured.checkpoint.tensors
        # JAX neither donates nor frees a buffer on the CPU while NumPy has a view of it.
        safe = {name for name in captured.immutable if _is_in_host_memory(tensors[name])}
        changing = {name: tensor for name, tensor in tensors.items() if name not in safe}
        parts = [part for tensor in changing.values() for part in (tensor.inputs if is_partial(tensor) else [tensor])]
        arrays = self._arrays(parts)
        fill(parts, arrays)
        copies = {id(part): InMemory(array, part.type) for part, array in zip(parts, arrays, strict=True)}
        copied = {name: _made_of(copies, tensor) for name, tensor in changing.items()}
        return replace(captured, checkpoint=replace(captured.checkpoint, tensors={**tensors, **copied}))

    def _arrays(self, parts: list[Tensor]) -> list[np.ndarray]:
        *offsets, size = accumulate((part.nbytes + -part.nbytes % _ALIGNMENT for part in parts), initial=0)
        if self._memory.size < size:
            self._memory = np.empty(size, np.uint8)
        placed = zip(parts, offsets, strict=True)
        return [np.ndarray(part.shape, part.type.carrier, self._memory, offset) for part, offset in placed]


def _is_in_host_memory(tensor: Tensor) -> bool:
    return all(isinstance(part, InMemory) for part in tensor.inputs or [tensor])


def _made_of(copies: dict[int, InMemory], tensor: Any) -> Tensor:
    """A tensor again, from the copies of its parts by their ids."""
    if not is_partial(tensor):
        return copies[id(tensor)]
    held = [replace(shard, tensor=copies[id(shard.tensor)]) for shard in tensor.shards if id(shard.tensor) in copies]
    return Sharded(held, tensor.shape, tensor.type)
