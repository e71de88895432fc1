"""What Linen and Haiku share. The model is a tree of arrays, and its modules exist only while it is applied."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from weightport import frameworks
from weightport.tracing.ownership import holdings_by_path, splits
from weightport.tracing.recorders.base import Place, Recorder
from weightport.tracing.recorders.jax import JaxTap
from weightport.tracing.recording import Fingerprint
from weightport.tracing.stacks import Stacks

Variables = Mapping[str, Mapping[str, Any]]
"""For each collection, such as "params", its arrays by their path from the applied module."""


@dataclass(frozen=True)
class Application:
    """How the variables of one `apply` lie in the model's tree."""

    prefix: str
    names: Mapping[str, str]
    """The stored name of each variable, by its path from the applied module."""

    def place(self, path: str) -> Place:
        return Place(self.prefix + path if path else self.prefix[:-1], self._holdings.get(path, {}))

    @cached_property
    def _holdings(self) -> dict[str, dict[str, str]]:
        return holdings_by_path(self.names)


class ApplyRecorder(Recorder):
    tap_type = JaxTap
    expects_calls = False

    def application(self, variables: Variables) -> Application | None:
        """Find the variables in the tree, which may be all of them, one collection, or a state that holds them.

        None if they are another model's.
        """
        params = self._prefix("params", variables.get("params", {}), near="")
        if params is None and variables.get("params"):
            self.expects_calls = True
            return None
        outer = _without("params", params or "")
        others = {
            name: self._prefix(name, arrays, near=outer) for name, arrays in variables.items() if name != "params"
        }
        found = {name: prefix for name, prefix in {"params": params, **others}.items() if prefix is not None}
        names = {path: prefix + path for name, prefix in found.items() for path in variables[name]}
        is_shared = all(_without(name, prefix) == outer for name, prefix in found.items())
        stored = {path: name for path, name in names.items() if name in self.weights}
        return Application(outer if is_shared else "", stored)

    def sliced(self, application: Application, variables: Variables) -> dict[str, Any]:
        """By stored name, the variables whose shape is not the stored one."""
        names = application.names
        seen = {names[path]: array for arrays in variables.values() for path, array in arrays.items() if path in names}
        return {name: array for name, array in seen.items() if array.shape != self.weights[name].shape}

    def _prefix(self, collection: str, arrays: Mapping[str, Any], near: str) -> str | None:
        """What comes before these arrays' paths in their stored names."""
        votes = Counter(prefix for path in arrays for prefix in self._prefixes.get(path, ()))

        def rank(prefix: str) -> tuple[int, bool, bool, int]:
            return -votes[prefix], _without(collection, prefix) != near, collection not in prefix, len(prefix)

        # An optimizer's state or a second network can have the same names; only the values tell them apart.
        return next((prefix for prefix in sorted(votes, key=rank) if self._may_hold(prefix, arrays)), None)

    def _may_hold(self, prefix: str, arrays: Mapping[str, Any]) -> bool:
        """False if all the arrays that could show it differ from those under `prefix`."""
        differs = False
        for path, array in sorted(arrays.items(), key=lambda item: item[1].size):
            if prefix + path in self.weights and not isinstance(array, jax.core.Tracer):
                value = frameworks.to_numpy(array)
                if value.size and np.any(value != value.flat[0]):  # Any two models start with the same zeros.
                    if self._stacks.matches(prefix + path, Fingerprint.of(value)):
                        return True
                    differs = True
        return not differs

    @cached_property
    def _stacks(self) -> Stacks:
        return Stacks(self.weights)

    @cached_property
    def _prefixes(self) -> dict[str, list[str]]:
        """For each ending of a stored name, what can come before it."""
        prefixes: dict[str, list[str]] = {}
        for name in self.weights:
            for ending in (name, *(ending for _, ending in splits(name))):
                prefixes.setdefault(ending, []).append(name.removesuffix(ending))
        return prefixes


def _without(collection: str, prefix: str) -> str:
    return ".".join(segment for segment in prefix.split(".") if segment != collection)
