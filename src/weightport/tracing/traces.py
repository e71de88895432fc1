"""What one run of a model leaves behind: its calls, its outputs and its weights."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from weightport.core.arguments import require_type
from weightport.core.errors import WeightportError

if TYPE_CHECKING:
    from weightport.storage.addresses import Address

Scalar = bool | int | float | str | None
Attribute = Scalar | tuple[Any, ...]
Arrays = Mapping[str, np.ndarray]


class TraceError(WeightportError, ValueError):
    """A run cannot be recorded."""


@dataclass(frozen=True)
class Weight:
    """A stored weight, or the part of it that one layer of a stack uses.

    `index` has an entry for each leading axis: a position, or None for the whole axis.
    """

    name: str
    index: tuple[int | None, ...] = ()

    def select(self, stored: Any) -> Any:
        """Take this part out of the whole array or `Tensor`."""
        if not self.index:
            return stored
        return stored[tuple(slice(None) if position is None else position for position in self.index)]

    def __str__(self) -> str:
        positions = ", ".join(":" if position is None else str(position) for position in self.index)
        return f"{self.name}[{positions}]" if self.index else self.name


@dataclass(frozen=True, eq=False)
class Call:
    """One call of one module. Its arrays are read-only, and equal arrays in a trace are one object."""

    index: int
    """Its position in `Trace.calls`."""
    path: str
    """The module's dotted name, as in the names of its weights. The model itself is ""."""
    parent: int | None = None
    """The index of the call that was running when this one began."""
    type: str = ""
    """The name of the module's class."""
    kind: str | None = None
    """What the module is in any framework, such as "linear", where that is known."""
    method: str = "__call__"
    attributes: Mapping[str, Attribute] = field(default_factory=dict)
    """The module's plain settings and the call's plain arguments."""
    inputs: Arrays = field(default_factory=dict)
    """Arrays by argument name, in order; nested ones have dotted names."""
    outputs: Arrays = field(default_factory=dict)
    """Arrays by their place in the result; a bare array is named ""."""
    weights: Mapping[str, Weight] = field(default_factory=dict)
    """By name within the module: its own weights, and those of children that are never called."""

    def __repr__(self) -> str:
        return f"Call({self.index}, {self.path!r}, {self.type}.{self.method})"


@dataclass(frozen=True, eq=False)
class Trace:
    """A model's weights, and every module's inputs and outputs on one run."""

    framework: str
    calls: tuple[Call, ...]
    """In the order in which they began, so a parent comes before its children."""
    outputs: Arrays = field(default_factory=dict)
    """What the run returned, or else what the last outermost call did."""
    weights: Mapping[str, Any] = field(default_factory=dict)
    """A `Checkpoint` of its own, which is empty if the weights were left out."""

    @classmethod
    def open(cls, source: Address, **options: Any) -> Trace:
        """Read a saved trace. Options are those of `weightport.open`."""
        from weightport.tracing.stored import read_trace

        require_type(source, str | os.PathLike, "`source`", "the path of a saved trace", TraceError)
        return read_trace(source, **options)

    def save(self, destination: Address, **options: Any) -> None:
        """Write the trace as safetensors, whatever the suffix. Options are those of `weightport.save`."""
        from weightport.tracing.stored import write_trace

        require_type(destination, str | os.PathLike, "`destination`", "a path", TraceError)
        write_trace(self, destination, **options)

    def children(self, call: Call | None) -> tuple[Call, ...]:
        """The calls made directly by `call`, in order; for None, the outermost calls."""
        require_type(call, Call | None, "`call`", "one of the trace's `.calls`, or None", TraceError)
        return self._children.get(None if call is None else call.index, ())

    def weights_of(self, call: Call) -> dict[str, np.ndarray]:
        """The values of `call.weights`, each cut down to the part that the call used."""
        require_type(call, Call, "`call`", "one of the trace's `.calls`", TraceError)
        stored = {local: weight for local, weight in call.weights.items() if weight.name in self.weights}
        return {local: np.asarray(weight.select(self.weights[weight.name])) for local, weight in stored.items()}

    @cached_property
    def _children(self) -> dict[int | None, tuple[Call, ...]]:
        children: dict[int | None, list[Call]] = {}
        for call in self.calls:
            children.setdefault(call.parent, []).append(call)
        return {parent: tuple(calls) for parent, calls in children.items()}

    def __repr__(self) -> str:
        return f"Trace({self.framework}, {len(self.calls)} calls, {len(self.weights)} weights)"


def last_outputs(calls: Sequence[Call]) -> Arrays:
    """The outputs of the last outermost call, which stand in for those of a run that returns none."""
    return next((call.outputs for call in reversed(calls) if call.parent is None), {})
