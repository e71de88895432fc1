"""Equinox. A model's `State` is named after the layers that own it, so `(model, state)` reads as one model."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from weightport.frameworks.base import Container, Members
from weightport.frameworks.jax import Pytrees


class EquinoxModules(Pytrees):
    framework = "equinox"
    is_module = has_settings = True


class EquinoxStates(Container):
    framework = "equinox"

    def members(self, container: Any) -> Members:
        values, markers = container.tree_flatten()
        return ((_name(marker, position), values[position]) for position, marker in enumerate(markers))

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        values = [changes.get(key, value) for key, value in self.members(container)]
        return container.tree_unflatten(container.tree_flatten()[1], values)


def _name(marker: Any, position: int) -> Hashable:
    """`make_with_state` marks each entry with its path, such as `Model.layers[0].ema_state_index`."""
    return ".".join(re.findall(r"[^.\[\]']+", marker)[1:]) if isinstance(marker, str) else f"state.{position}"


class EquinoxPairs(Container):
    framework = "equinox"
    is_module = has_settings = True
    _halves = (EquinoxModules(), EquinoxStates())

    def members(self, container: Any) -> Members:
        return (member for half, part in zip(self._halves, container, strict=True) for member in half.members(part))

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        return tuple(half.with_members(part, changes) for half, part in zip(self._halves, container, strict=True))

    def modules(self, container: Any) -> Iterable[tuple[str, Any]]:
        from weightport.frameworks.walking import modules

        return modules(container[0])
