"""Finds the adapter for an object, importing no framework that the user has not."""

import sys
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

from weightport.frameworks.base import Adapter

# The class, as its module and name, and its adapter, as a module of this package and a name. The first match wins.
_CLASSES = (
    ("weightport.tensors.tensor", "Tensor", "plain", "LazyTensors"),
    ("numpy", "ndarray", "plain", "NumpyArrays"),
    ("numpy", "generic", "plain", "NumpyArrays"),
    ("torch", "Tensor", "torch", "TorchArrays"),
    ("mlx.core", "array", "mlx", "MlxArrays"),
    ("keras", "Variable", "keras", "KerasVariables"),
    ("keras", "Layer", "keras", "KerasLayers"),  # Before torch: under that backend a layer is a torch module too.
    ("keras", "Optimizer", "keras", "KerasOptimizers"),
    ("torch.nn", "Module", "torch_modules", "TorchModules"),
    ("mlx.nn", "Module", "mlx", "MlxModules"),
    ("flax.nnx", "Variable", "nnx", "NnxVariables"),
    ("flax.nnx", "Pytree", "nnx", "NnxModules"),
    ("flax.core.meta", "AxisMetadata", "jax", "LinenBoxes"),
    ("equinox", "Module", "equinox", "EquinoxModules"),
    ("equinox.nn", "State", "equinox", "EquinoxStates"),
    ("jax", "Array", "jax", "JaxArrays"),
    ("jax", "ShapeDtypeStruct", "jax", "JaxArrays"),
    ("jax.core", "Tracer", "jax", "JaxArrays"),
)


def adapter_for(value: Any) -> Adapter | None:
    """None for a value that neither is nor holds an array."""
    cls: type = type(value)
    if cls is tuple and len(value) == 2 and tuple(map(_adapter_name, value)) == ("EquinoxModules", "EquinoxStates"):
        return _adapter("equinox", "EquinoxPairs")
    return _for_class(cls)


def _adapter_name(value: Any) -> str:
    cls: type = type(value)
    return type(_for_class(cls)).__name__


@lru_cache(maxsize=4096)
def _for_class(cls: type) -> Adapter | None:
    if issubclass(cls, str | bytes):  # NumPy's own strings too.
        return None
    for module, name, home, adapter in _CLASSES:
        if (base := getattr(sys.modules.get(module), name, None)) and issubclass(cls, base):
            return _adapter(home, adapter)
    if issubclass(cls, dict | list | tuple):
        return _adapter("plain", "PlainContainers")
    if (jax := sys.modules.get("jax")) and cls is not type(None) and jax.tree_util.is_tree_node(cls):
        return _adapter("jax", "Pytrees")
    if issubclass(cls, Mapping):
        return _adapter("plain", "PlainContainers")
    return _adapter("plain", "Dataclasses") if is_dataclass(cls) else None


@cache
def _adapter(home: str, name: str) -> Adapter:
    return getattr(import_module(f"{__package__}.{home}"), name)()
