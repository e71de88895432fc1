"""Move a model's weights between frameworks, and prove that the port is right."""

from importlib import import_module as _import_module

__version__ = "0.2.0"

# Each name is imported on first use, so that a command pays only for what it runs. `__init__.pyi` gives their types.
_HOMES = {
    "core.errors": "CastError ChecksumError ConfigError FormatError LoadError NotFoundError RecipeError "
    "StorageError WeightportError",
    "storage.configs": "load_config save_config",
    "tensors.checkpoint": "Checkpoint",
    "tensors.extras": "Opaque",
    "tensors.report": "Report",
    "tensors.tensor": "Tensor",
    "sources.open": "open",
    "recipes": "Op Plan Recipe",
    "transfer.convert": "convert",
    "transfer.diff": "diff",
    "transfer.load": "load",
    "transfer.save": "save",
    "transfer.verify": "verify",
    "tracing": "Trace TraceError trace",
    "comparison": "Comparison compare",
    "inference": "InferenceError PortError infer port",
    "training": "CheckpointManager",
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names.split()}
__all__ = [*_HOME_OF, "training"]


def __getattr__(name: str) -> object:
    if name == "training":
        return _import_module(f"{__name__}.training")
    if name not in _HOME_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(_import_module(f"{__name__}.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted(__all__)
