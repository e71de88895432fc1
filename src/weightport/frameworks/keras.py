"""Keras 3, on any backend."""

import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import keras

from weightport.core import trees
from weightport.frameworks.base import Box, Container, Members

# Keras's own registers, which list again what the attributes hold, and what `compile` adds.
_REGISTERS = re.compile(
    r"_(layers|metrics|(non_)?trainable_variables|seed_generators|functional|operations.*|nodes.*|(in|out)bound_nodes"
    r"|(in|out)puts.*|losses.*|torch_params|modules|parameters|buffers|tracker|compile_.*|jax_state.*)|optimizer"
)


class KerasLayers(Container):
    framework = "keras"
    is_module = is_mutable = has_settings = True

    def members(self, container: Any) -> Members:
        members = dict(_graph_members(container)) if _is_graph(container) else {}
        seen = {id(part) for value in members.values() for part in _parts(value)}
        for name, value in (vars(container) | vars(container).get("_modules", {})).items():
            if not _REGISTERS.fullmatch(name) and (parts := set(map(id, _parts(value)))):
                is_private = name.startswith("_")
                if not (is_private and parts <= seen):
                    members[name if name.lstrip("_") in members else name.lstrip("_")] = _plain(value)
                    seen |= parts
        # `add_weight` needs no attribute.
        for variable in container._trainable_variables + container._non_trainable_variables:
            if id(variable) not in seen:
                is_usable = variable.name not in members and not re.fullmatch(r"variable(_\d+)?", variable.name)
                members[variable.name if is_usable else f"variable_{len(members)}"] = variable
        return members.items()

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        return container


def _is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential | keras.Function)


def _graph_members(model: Any) -> Iterator[tuple[Hashable, Any]]:
    """Layers go by the names that they were given. Automatic names differ between instances; positions do not."""
    for position, layer in enumerate(model.layers):
        yield (f"layers.{position}" if _has_automatic_name(layer) else layer.name), layer


def _has_automatic_name(layer: Any) -> bool:
    return re.sub(r"_\d+$", "", layer.name).replace("_", "") == type(layer).__name__.lower()


def _parts(value: Any) -> Iterator[Any]:
    """The layers and variables in an attribute."""
    if isinstance(value, keras.Layer | keras.Variable | keras.random.SeedGenerator):
        if not isinstance(value, keras.metrics.Metric):
            yield value
    else:
        for _, member in trees.plain_children(value) or ():
            yield from _parts(member)


def _plain(value: Any) -> Any:
    return {"state": value.state} if isinstance(value, keras.random.SeedGenerator) else value


class KerasOptimizers(Container):
    framework = "keras"
    is_mutable = True

    def members(self, container: Any) -> Members:
        return trees.plain_children(list(container.variables)) or ()

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        return container


class KerasVariables(Box):
    framework = "keras"

    def content(self, box: Any) -> Any:
        # Other backends' arrays go through NumPy.
        return box.value if keras.backend.backend() in ("jax", "torch", "numpy") else box.numpy()

    def with_content(self, box: Any, value: Any, in_place: bool) -> Any:
        box.assign(value)
        return box

    def is_random_state(self, box: Any) -> bool:
        return box.name == "seed_generator_state"
