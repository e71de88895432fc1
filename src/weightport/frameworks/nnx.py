"""Flax NNX objects and their variables."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from weightport.core.trees import ListIndex
from weightport.frameworks.base import Box, Container, Members


class NnxModules(Container):
    framework = "nnx"
    is_module = is_mutable = has_settings = True

    def members(self, container: Any) -> Members:
        attributes = ((name, value) for name, value in vars(container).items() if not name.startswith("_pytree__"))
        # What is declared static is no part of the state, even if it is an array.
        is_data = getattr(container, "_pytree__nodes", {}) if container._pytree__is_pytree else None
        return (
            (ListIndex(name) if name.isdecimal() else name, value)
            for name, value in attributes
            if is_data is None or is_data.get(name)
        )

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        vars(container).update({str(key): value for key, value in changes.items()})
        return container

    def copy(self, container: Any) -> Any:
        return nnx.clone(container)


class NnxVariables(Box):
    framework = "nnx"

    def content(self, box: Any) -> Any:
        value = box.get_raw_value()
        return value[...] if isinstance(value, jax.Ref) else value

    def with_content(self, box: Any, value: Any, in_place: bool) -> Any:
        if not in_place:
            return box.copy(value)
        if isinstance(reference := box.get_raw_value(), jax.Ref):
            reference[...] = value
        else:
            box.set_raw_value(value)
        return box

    def is_random_state(self, box: Any) -> bool:
        return isinstance(box, nnx.RngState)
