"""One recorder a framework. Each imports its framework, so it is loaded only for a model that needs it."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

from weightport import frameworks
from weightport.tracing.recorders.base import Recorder

__all__ = ["Recorder", "frameworks_of", "recorder_type"]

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


def frameworks_of(model: Any) -> list[str]:
    """The frameworks to watch. Which one a tree of arrays belongs to shows only when it is applied."""
    for _, module in frameworks.modules(model):
        return [frameworks.name_of(module)]
    return [name for name, library in _APPLIED.items() if library in sys.modules]


def recorder_type(framework: str) -> type[Recorder]:
    return getattr(import_module(f"{__name__}.{framework}"), _RECORDERS[framework])
