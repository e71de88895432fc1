"""Move a model's weights between frameworks, and prove that the port is right."""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that a command pays only for what it runs.
_HOMES = {
    "core.errors": "CastError ChecksumError ConfigError FormatError LoadError NotFoundError RecipeError "
    "StorageError WeightportError",
    "tensors.tensor": "Tensor",
    "tensors.checkpoint": "Checkpoint",
    "tensors.report": "Report",
    "recipes": "Op Plan Recipe",
    "sources.open": "open",
    "transfer.save": "save",
    "transfer.convert": "convert",
    "transfer.load": "load",
    "transfer.diff": "diff",
    "transfer.verify": "verify",
    "tracing": "Trace TraceError trace",
    "comparison": "Comparison compare",
    "inference": "PortError infer port",
    "training": "CheckpointManager",
    "storage.configs": "load_config save_config",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = [*_HOME_OF, "training"]


def __getattr__(name: str) -> Any:
    if name == "training":
        return import_module(f"{__name__}.training")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
