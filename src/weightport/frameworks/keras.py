"""Keras 3, on any backend."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import keras
from keras.src.ops.node import Node as GraphNode
from keras.src.saving import saving_lib
from keras.src.utils.naming import to_snake_case

from weightport.core import trees
from weightport.frameworks.base import Box, Container, Members

# Keras's own registers, which list again what the attributes hold, and what `compile` adds.
_REGISTERS = re.compile(
    r"_(layers|metrics|(non_)?trainable_variables|seed_generators|functional|operations.*|nodes.*|(in|out)bound_nodes"
    r"|(in|out)puts.*|losses.*|torch_params|modules|parameters|buffers|tracker|compile_.*|jax_state.*)|optimizer"
)
_SCALARS = {bool, int, float, str, type(None)}


class KerasLayers(Container):
    framework = "keras"
    is_module = is_mutable = has_settings = True

    def members(self, container: Any) -> Members:
        members = dict(_graph_members(container)) if _is_graph(container) else {}
        seen = {id(part) for value in members.values() for part in _parts(value)}
        for name, value in (vars(container) | vars(container).get("_modules", {})).items():
            if _may_hold_parts(value) and not _REGISTERS.fullmatch(name) and (parts := set(map(id, _parts(value)))):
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
        if isinstance(container, keras.layers.Normalization):
            container.finalize_state()  # It runs on copies of its variables.
        return container

    def copy(self, container: Any) -> Any:
        return _twin(container, {})

    def other_names(self, container: Any) -> list[dict[int, str]]:
        by_name = dict(_names(container, lambda _, layer: layer.name))
        by_position = dict(_names(container, lambda position, _: f"layers.{position}"))
        return [by_name, by_position, _file_names(container)]


def _twin(value: Any, twins: dict[int, Any]) -> Any:
    """Copy variables and what leads to them. Keras's own copy goes through a file, and needs every class registered."""
    if id(value) in twins:
        return twins[id(value)]
    if isinstance(value, keras.Variable):
        twin = twins[id(value)] = copy.copy(value)
        if keras.backend.backend() != "jax":  # There, assigning replaces the array.
            twin._initialize(value.numpy())
        return twin
    if isinstance(value, keras.Operation | keras.random.SeedGenerator | GraphNode):
        twin = twins[id(value)] = object.__new__(type(value))
        vars(twin).update(_twin(vars(value), twins))
        return twin
    if isinstance(value, dict):
        return {key: _twin(member, twins) for key, member in value.items()}
    if isinstance(value, list) or type(value) is tuple:
        members = [_twin(member, twins) for member in value]
        return members if isinstance(value, list) else tuple(members)
    return value


def _is_graph(layer: Any) -> bool:
    return isinstance(layer, keras.Sequential | keras.Function)


def _graph_members(model: Any) -> Iterator[tuple[Hashable, Any]]:
    """Layers go by their names. Automatic ones count on from model to model, so we count afresh."""
    counts: Counter[str] = Counter()
    for layer in model.layers:
        stem = re.sub(r"_\d+$", "", layer.name)
        is_automatic = stem.replace("_", "") == type(layer).__name__.lower()
        yield (_numbered(stem, counts) if is_automatic else layer.name), layer


def _numbered(stem: str, counts: Counter[str]) -> str:
    counts[stem] += 1
    return stem if counts[stem] == 1 else f"{stem}_{counts[stem] - 1}"


def _names(layer: Any, key: Callable[[int, Any], str], prefix: str = "") -> Iterator[tuple[int, str]]:
    """Each variable's name when the layers of a graph go by `key(position, layer)`."""
    keys = {id(child): key(position, child) for position, child in enumerate(layer.layers if _is_graph(layer) else ())}
    members = trees.flatten(dict(KerasLayers().members(layer)))
    for name, (_, member) in members.items():
        if isinstance(member, keras.Layer):
            yield from _names(member, key, f"{prefix}{keys.get(id(member), name)}.")
        else:
            yield id(member), prefix + name


def _file_names(model: Any) -> dict[int, str]:
    """Each variable's name in Keras's own files, which number them."""
    names: dict[int, str] = {}

    def visit(value: Any, path: str, seen: set[int]) -> None:
        if id(value) in seen:
            return
        if isinstance(value, keras.Layer):
            seen.add(id(value))
            names.update({id(variable): f"{path}vars.{key}" for key, variable in _stored_variables(value)})
            for name, child in saving_lib._walk_saveable(value):
                visit(child, f"{path}{name}.", seen)
        elif isinstance(value, list | tuple | dict):
            counts: Counter[str] = Counter()
            for child in value.values() if isinstance(value, dict) else value:
                stem = "container" if isinstance(child, list | tuple | dict) else to_snake_case(type(child).__name__)
                visit(child, f"{path}{_numbered(stem, counts)}.", seen)

    visit(model, "", set())
    return names


def _stored_variables(layer: Any) -> Iterable[tuple[Any, Any]]:
    """A layer's own variables under their keys in Keras's files. A quantized layer has an order of its own."""
    variables = layer._trainable_variables + layer._non_trainable_variables
    if not variables:
        return ()
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    if getattr(layer, "lora_enabled", False):  # Keras stores the kernel with the update merged into it.
        store["0"] = layer._embeddings if isinstance(layer, keras.layers.Embedding) else layer._kernel
    return store.items() if all(isinstance(value, keras.Variable) for value in store.values()) else enumerate(variables)


def _may_hold_parts(value: Any) -> bool:
    """A quick test that spares most of a layer's many attributes the full one."""
    return type(value) not in _SCALARS and not (isinstance(value, list | dict) and not value)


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
    has_fixed_dtype = notifies_holder = True

    def content(self, box: Any) -> Any:
        # Other backends' arrays go through NumPy.
        return box.value if keras.backend.backend() in ("jax", "torch", "numpy") else box.numpy()

    def with_content(self, box: Any, value: Any, in_place: bool) -> Any:
        box.assign(value)
        return box

    def is_random_state(self, box: Any) -> bool:
        return box.name == "seed_generator_state"
