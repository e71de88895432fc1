"""Equinox. A model's `State` is named after the layers that own it, so `(model, state)` reads as one model."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from weightport.frameworks import walking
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
    _modules, _states = EquinoxModules(), EquinoxStates()

    def members(self, container: Any) -> Members:
        model, state = container
        return (dict(self._modules.members(model)) | dict(self._states.members(state))).items()

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        model, state = container
        in_state = dict(self._states.members(state))
        in_model = {key: value for key, value in changes.items() if key not in in_state}
        return self._modules.with_members(model, in_model), self._states.with_members(state, changes)

    def modules(self, container: Any) -> Iterable[tuple[str, Any]]:
        return walking.modules(container[0])
