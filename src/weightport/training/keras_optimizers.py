"""The optimizers that Keras models hold. They are saved under their model, as in Keras's own files."""

import sys
from typing import Any

from weightport.core.trees import TreePath
from weightport.frameworks import Template


def held_optimizers(state: Template) -> dict[TreePath, tuple[Any, Any]]:
    """Each that the state does not list by itself, with its model. A model that is not compiled has None."""
    if (keras := sys.modules.get("keras")) is None:
        return {}
    owners = dict.fromkeys(slot.node.parent for slot in state.slots.values() if slot.node.parent)
    nodes = dict.fromkeys(node for owner in owners for node in owner.lineage())
    seen = {id(node.value) for node in nodes if isinstance(node.value, keras.Optimizer)}
    found = {}
    for node in (node for node in nodes if isinstance(node.value, keras.Model)):
        held = {name: value for name, value in vars(node.value).items() if isinstance(value, keras.Optimizer)}
        for name, optimizer in ({"optimizer": None} | held).items():
            if optimizer is None or id(optimizer) not in seen:
                found[*node.path, name] = (optimizer, node.value)
                seen.add(id(optimizer))
    return found
