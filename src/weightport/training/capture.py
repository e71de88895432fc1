"""A trainer's state as a checkpoint."""

import enum
import sys
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightport.core.trees import TreePath
from weightport.frameworks import Slot, Template
from weightport.frameworks.shards import Sharded
from weightport.frameworks.walking import Node
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.skeleton import decode, encode
from weightport.tensors.tensor import Tensor
from weightport.training.accessors import accessors
from weightport.training.saved import joined

_LAYER_LIBRARIES = ("equinox.", "flax.", "keras.", "mlx.")


@dataclass(frozen=True)
class Captured:
    checkpoint: Checkpoint
    kinds: dict[str, str]
    library: str
    """These two are for the step's record."""
    buffers: frozenset[str]
    """Those of torch modules, such as BatchNorm's statistics, in which replicas drift apart."""
    immutable: frozenset[str]
    """The tensors that training cannot write to."""


def capture(state: Any) -> Captured:
    """Everything in a state that a resumed run needs. The arrays are not copied; the other values are."""
    template = Template(state)
    loose = {name: slot.library.framework for name, slot in template.slots.items() if slot.node.owner is None}
    library = max(counts := Counter(loose.values()), key=counts.__getitem__, default="numpy")
    kinds = {name: kind for name, kind in loose.items() if kind != library} | key_kinds(template)
    leaves = _leaves(template)
    for name, (path, value, accessor) in accessors(template).items():
        if value is None:
            continue
        inside = Template(accessor.get(value, template))
        leaves.pop(name, None)
        leaves |= {joined(name, below): ((*path, *rest), leaf) for below, (rest, leaf) in _leaves(inside).items()}
        if not accessor.knows_library:
            libraries = {below: slot.library.framework for below, slot in inside.slots.items()}
            kinds |= {joined(name, below): kind for below, kind in (libraries | key_kinds(inside)).items()}
        if kind := accessor.kind(value):
            kinds[name] = kind
    buffers = frozenset(name for name, slot in template.slots.items() if _is_buffer(slot))
    immutable = frozenset(name for name, slot in template.slots.items() if slot.library.framework == "jax")
    return Captured(_as_checkpoint(leaves), kinds, library, buffers, immutable)


def own_settings(template: Template) -> dict[str, Any]:
    """The numbers and text in the user's own modules, which may be counters. In a library's layers they are not."""
    return {
        name: value
        for name, value in template.settings.items()
        if isinstance(value, int | float | str) and not _is_in_library_layer(template.leaves[name][1])
    }


def key_kinds(template: Template) -> dict[str, str]:
    """The dtype of each typed PRNG key, such as `key<rbg>`, by name."""
    return {name: str(slot.array.dtype) for name, slot in template.slots.items() if _is_key(slot)}


def is_partial(tensor: Tensor) -> bool:
    """Whether other processes hold some of it."""
    return isinstance(tensor, Sharded) and not tensor.is_whole


def _leaves(template: Template) -> dict[str, tuple[TreePath, Any]]:
    kept = {name: slot.tensor() for name, slot in template.slots.items()} | template.values | own_settings(template)
    return {name: (path, kept[name]) for name, (path, _) in template.leaves.items() if name in kept}


def _as_checkpoint(leaves: dict[str, tuple[TreePath, Any]]) -> Checkpoint:
    tensors = {name: leaf for name, (_, leaf) in leaves.items() if isinstance(leaf, Tensor)}
    copies = {name: (path, _copied(leaf, name)) for name, (path, leaf) in leaves.items() if name not in tensors}
    extras, paths = Extras.gather(leaves | copies, tensors)
    return Checkpoint(tensors, extras=extras, paths=paths, origin="the state")


def _copied(value: Any, name: str) -> Any:
    """A value as it will be restored. What cannot be stored is refused here, before anything is written."""
    return decode(encode(value.value if isinstance(value, enum.Enum) else value, name))


def _is_in_library_layer(node: Node) -> bool:
    return node.owner is not None and type(node.owner.value).__module__.startswith(_LAYER_LIBRARIES)


def _is_key(slot: Slot) -> bool:
    return slot.library.framework == "jax" and not isinstance(slot.array.dtype, np.dtype)


def _is_buffer(slot: Slot) -> bool:
    is_in_module = slot.library.framework == "torch" and slot.node.owner is not None
    return is_in_module and not isinstance(slot.array, sys.modules["torch"].nn.Parameter)
