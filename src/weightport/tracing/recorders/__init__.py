"""One recorder a framework. Each imports its framework, so it is loaded only for a model that needs it."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from weightport import frameworks
from weightport.tracing.recorders.base import Recorder
from weightport.tracing.traces import TraceError

__all__ = ["Recorder", "recorders_for"]

_RECORDERS = {
    "torch": "TorchRecorder",
    "mlx": "MlxRecorder",
    "equinox": "EquinoxRecorder",
    "nnx": "NnxRecorder",
    "linen": "LinenRecorder",
    "haiku": "HaikuRecorder",
    "keras": "KerasRecorder",
}
_APPLIED = {"linen": "flax.linen", "haiku": "haiku"}
_MISTAKEN = (
    ("flax.linen", "Module", "Give its variables: `trace(variables, lambda variables: net.apply(variables, x))`."),
    ("haiku", "Transformed", "Give its parameters: `trace(params, lambda params: net.apply(params, key, x))`."),
    ("flax.nnx", "State", "Give the module: `trace(nnx.merge(graphdef, state), run)`."),
)


def recorders_for(model: Any) -> list[type[Recorder]]:
    """The recorders to watch with. Which framework a tree of arrays belongs to shows only when it is applied."""
    for library, name, advice in _MISTAKEN:
        if isinstance(model, getattr(sys.modules.get(library), name, ())):
            raise TraceError(f"A `{library}.{name}` cannot be traced. {advice}")
    if first := next(frameworks.modules(model), None):
        names = [frameworks.name_of(first[1])]
    else:
        names = [name for name, library in _APPLIED.items() if library in sys.modules]
    return [getattr(import_module(f"{__name__}.{name}"), _RECORDERS[name]) for name in names]
