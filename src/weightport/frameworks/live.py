"""Reading live models and trees."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

import numpy as np

from weightport.core.errors import FormatError
from weightport.frameworks.base import Arrays
from weightport.frameworks.conventions import layers
from weightport.frameworks.registry import adapter_for
from weightport.frameworks.slots import Template
from weightport.frameworks.walking import Node, leaves
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.tensor import Tensor


def checkpoint(model: Any, *, settings: bool = False) -> Checkpoint:
    """The arrays of a model or tree as lazy tensors, and its other values as extras. Nothing is copied.

    With `settings`, the numbers and text inside modules are kept too.
    """
    if adapter_for(model) is None or _is_stateless(model):
        raise FormatError(
            f"A {type(model).__name__} is neither a path nor a model. Give a torch, MLX, NNX, Equinox or Keras module, "
            "or a tree of arrays (for Linen and Haiku, the parameters)."
        )
    template = Template(model)
    tensors = _tensors(template)
    values = dict(template.values)
    if settings:
        values |= {name: value for name, value in template.settings.items() if isinstance(value, int | float | str)}
    if values:
        kept = tensors | values
        named = {name: (path, kept[name]) for name, (path, _) in template.leaves.items() if name in kept}
        extras, paths = Extras.gather(named, tensors)
    else:
        extras, paths = Extras(), {name: slot.path for name, slot in template.slots.items()}
    metadata = {}
    if convention := module_framework(template):
        metadata = {CONVENTION_KEY: convention, **layers.record(template, convention)}
    elif isinstance(model, OrderedDict) and hasattr(model, "_metadata"):  # How torch marks a module's state dict.
        metadata = {CONVENTION_KEY: "torch"}
    return Checkpoint(tensors, convention or "memory", metadata, extras, paths, origin=f"the {type(model).__name__}")


def _is_stateless(model: Any) -> bool:
    """Whether it is a Linen module or a transformed Haiku function, which keep their weights elsewhere."""
    homes = {base.__module__ for base in type(model).__mro__}
    return not homes.isdisjoint({"flax.linen.module", "haiku._src.transform"})


def _tensors(template: Template) -> dict[str, Tensor]:
    """The members of a tie share one."""
    tensors = {}
    by_tie: dict[Hashable, Tensor] = {}
    for name, slot in template.slots.items():
        if (tie := slot.tie) is slot:
            tensors[name] = slot.tensor()
        else:
            tensors[name] = by_tie[tie] = by_tie.get(tie) or slot.tensor()
    return tensors


def module_framework(template: Template) -> str | None:
    """The framework whose modules hold all the arrays, if there is one."""
    owners = {slot.node.owner for slot in template.slots.values()} or {template.root}
    found = {owner.container.framework if owner and owner.is_module else None for owner in owners}
    return found.pop() if len(found) == 1 else None


def name_of(model: Any) -> str:
    """The framework of a model (torch, mlx, nnx, equinox, keras) or of a tree's arrays (torch, mlx, jax, numpy)."""
    root = Node(model)
    nodes = (
        [root] if root.is_module else [node for _, node in leaves(root).values() if isinstance(node.adapter, Arrays)]
    )
    holders = [node for node in nodes if node.is_module] or [node.owner for node in nodes if node.owner] or nodes
    return next((node.adapter.framework for node in holders if node.adapter), "numpy")


def arrays(model: Any) -> dict[str, Any]:
    """The framework's own arrays by name. They may be tracers."""
    return {name: node.value for name, (_, node) in leaves(Node(model)).items() if isinstance(node.adapter, Arrays)}


def is_array(value: Any) -> bool:
    return isinstance(adapter_for(value), Arrays)


def to_numpy(array: Any) -> np.ndarray:
    """Any framework's array or variable as a NumPy array of the same dtype. It may share the memory."""
    node = Node(array).unboxed()
    return node.adapter.to_numpy(node.value) if isinstance(node.adapter, Arrays) else np.asarray(array)
