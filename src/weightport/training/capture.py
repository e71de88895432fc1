"""A trainer's state as a checkpoint, and a copy of it that training can no longer change."""

import enum
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from weightport.core.trees import TreePath
from weightport.frameworks import Slot, Template
from weightport.frameworks.shards import Sharded
from weightport.frameworks.walking import Node
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.reading import fill
from weightport.tensors.skeleton import decode, encode
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.training.objects import Place, holders, joined

_LAYER_LIBRARIES = ("equinox.", "flax.", "keras.", "mlx.")
_ALIGNMENT = 64


@dataclass(frozen=True)
class Captured:
    checkpoint: Checkpoint
    kinds: dict[str, str]
    buffers: frozenset[str]
    """The tensors of torch modules that are not trained, such as BatchNorm's, in which replicas drift apart."""


def capture(state: Any) -> Captured:
    """Everything in a state that a resumed run needs. The arrays are not copied; the other values are."""
    template = Template(state)
    leaves, kinds = _leaves(template), key_kinds(template)
    for name, (value, holder) in holders(template).items():
        inside = Template(holder.get(value, Place(name, template, {})))
        path = template.leaves[name][0]
        leaves.pop(name, None)
        leaves |= {joined(name, below): ((*path, *rest), leaf) for below, (rest, leaf) in _leaves(inside).items()}
        if not holder.has_one_library:
            libraries = {below: slot.library.framework for below, slot in inside.slots.items()}
            kinds |= {joined(name, below): kind for below, kind in (libraries | key_kinds(inside)).items()}
        if kind := holder.kind(value):
            kinds[name] = kind
    tensors = {name: leaf for name, (_, leaf) in leaves.items() if isinstance(leaf, Tensor)}
    leaves |= {name: (path, _copied(leaf, name)) for name, (path, leaf) in leaves.items() if name not in tensors}
    extras, paths = Extras.gather(leaves, tensors)
    buffers = frozenset(name for name, slot in template.slots.items() if _is_buffer(slot))
    return Captured(Checkpoint(tensors, extras=extras, paths=paths, origin="the state"), kinds, buffers)


def _leaves(template: Template) -> dict[str, tuple[TreePath, Any]]:
    kept = {name: slot.tensor() for name, slot in template.slots.items()} | template.values | own_settings(template)
    return {name: (path, kept[name]) for name, (path, _) in template.leaves.items() if name in kept}


def own_settings(template: Template) -> dict[str, Any]:
    """The numbers and text in the user's own modules, which may be counters. In a library's layers they are not."""
    return {
        name: value
        for name, value in template.settings.items()
        if isinstance(value, int | float | str) and not _is_in_library_layer(template.leaves[name][1])
    }


def _is_in_library_layer(node: Node) -> bool:
    return node.owner is not None and type(node.owner.value).__module__.startswith(_LAYER_LIBRARIES)


def key_kinds(template: Template) -> dict[str, str]:
    """The dtype of each typed PRNG key, such as `key<rbg>`, by name."""
    return {name: str(slot.array.dtype) for name, slot in template.slots.items() if _is_key(slot)}


def _is_key(slot: Slot) -> bool:
    return slot.library.framework == "jax" and not isinstance(slot.array.dtype, np.dtype)


def _is_buffer(slot: Slot) -> bool:
    return slot.library.framework == "torch" and slot.node.owner is not None and not slot.array.requires_grad


def _copied(value: Any, name: str) -> Any:
    """A value as it will be restored. What cannot be stored is refused here, before anything is written."""
    return decode(encode(value.value if isinstance(value, enum.Enum) else value, name))


class Snapshots:
    """Copies states into one block of memory, which is reused because fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def take(self, captured: Captured) -> Captured:
        """The copy is valid until the next one is taken."""
        tensors = captured.checkpoint.tensors
        parts = [part for tensor in tensors.values() for part in (tensor.inputs if is_partial(tensor) else [tensor])]
        arrays = self._arrays(parts)
        fill(parts, arrays)
        copies = {id(part): InMemory(array, part.type) for part, array in zip(parts, arrays, strict=True)}

        def copy_of(tensor: Any) -> Tensor:
            if not is_partial(tensor):
                return copies[id(tensor)]
            held = [
                replace(shard, tensor=copies[id(shard.tensor)]) for shard in tensor.shards if id(shard.tensor) in copies
            ]
            return Sharded(held, tensor.shape, tensor.type)

        copied = {name: copy_of(tensor) for name, tensor in tensors.items()}
        return replace(captured, checkpoint=replace(captured.checkpoint, tensors=copied))

    def _arrays(self, parts: list[Tensor]) -> list[np.ndarray]:
        offsets = [0]
        for part in parts:
            offsets.append(offsets[-1] + -(-part.nbytes // _ALIGNMENT) * _ALIGNMENT)
        if self._memory.size < offsets[-1]:
            self._memory = np.empty(offsets[-1], np.uint8)
        return [
            np.ndarray(part.shape, part.type.carrier, self._memory, at)
            for part, at in zip(parts, offsets, strict=False)
        ]


def is_partial(tensor: Tensor) -> bool:
    """Whether other processes hold some of it."""
    return isinstance(tensor, Sharded) and not tensor.is_whole
