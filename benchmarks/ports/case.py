"""A port at one size and dtype, beside its reference."""

import functools
import importlib
import inspect
import os
import pkgutil
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from benchmarks.ports.faults import Edit, Fault
from benchmarks.ports.frameworks import TORCH, to_numpy
from benchmarks.ports.reference import Arrays, Size
from benchmarks.ports.scramble import rename, scramble


def _ports_in(folder: str) -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / folder)]))


DEVELOPMENT = _ports_in("development")
HELD_OUT = _ports_in("held_out")


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    module: ModuleType
    reference: Any
    """The transformers model, in evaluation mode."""
    dtype: str
    scrambled: bool = False
    fault: Fault | None = None

    @property
    def hub(self) -> str:
        return self.module.REFERENCE.hub

    @property
    def framework(self) -> str:
        return self.module.FRAMEWORK.name

    @property
    def faults(self) -> list[Fault]:
        faults = self.module.faults(self.reference.config)
        return [replace(fault, path=rename(fault.path, self._code.words)) for fault in faults]

    def with_fault(self, fault: Fault | str) -> "Case":
        """The same reference, and a port with one of `faults`, which may be given by name."""
        if isinstance(fault, str):
            fault = {known.name: known for known in self.faults}[fault]
        return replace(self, fault=fault)

    def run_reference(self, model: Any) -> Any:
        import torch

        inputs = self._inputs(str(self.reference.dtype).removeprefix("torch."))
        with torch.no_grad():
            outputs = model(**{name: TORCH.array(value) for name, value in inputs.items()})
        return getattr(outputs, self.module.REFERENCE.output)

    def run(self, model: Any) -> Any:
        inputs = {name: self.module.FRAMEWORK.array(value) for name, value in self._inputs(self.dtype).items()}
        return self._code.namespace["run"](model, self.reference.config, **inputs)

    def error(self) -> float:
        """How far the loaded port's output is from the reference's, relative to its size."""
        expected = to_numpy(self.run_reference(self.reference)).astype(np.float64)
        actual = to_numpy(self.run(self.loaded())).astype(np.float64)
        if actual.shape != expected.shape:
            raise ValueError(f"The port's output has shape {actual.shape}, but the reference's has {expected.shape}.")
        return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))

    def fresh(self) -> Any:
        """A newly initialized port, the same each time."""
        create = functools.partial(self._code.namespace["create"], self.reference.config)
        return self.module.FRAMEWORK.create(create, self.dtype)

    def loaded(self) -> Any:
        """A new port that holds the hand mapping's weights."""
        return self.load(self.fresh(), self.weights())

    def weights(self) -> Arrays:
        """The hand mapping's result, by the port's names, after the damage of any fault in weights."""
        state = {name: to_numpy(tensor) for name, tensor in self.reference.state_dict().items()}
        weights = self.module.map_weights(state, self.reference.config)
        if self.fault and self.fault.kind == "weights":
            weights |= self.fault.change(weights)
        return {
            rename(name, self._code.words): np.asarray(value, self.dtype, order="C")
            for name, value in weights.items()
            if value is not None
        }

    def load(self, model: Any, weights: Arrays) -> Any:
        """Return the port with these tensors replaced; a mutable one is filled in place."""
        shapes = {name: tuple(tensor.shape) for name, tensor in self.module.FRAMEWORK.tensors(model).items()}
        for name, value in weights.items():
            if shapes.get(name) != value.shape:
                raise ValueError(f"{name} is given with shape {value.shape}, but the port has {shapes.get(name)}.")
        return self.module.FRAMEWORK.load(model, weights)

    def read(self, model: Any) -> Arrays:
        """The tensors that a port holds now."""
        return {name: to_numpy(tensor) for name, tensor in self.module.FRAMEWORK.tensors(model).items()}

    def _inputs(self, dtype: str) -> Arrays:
        inputs = self.module.REFERENCE.inputs(self.reference.config, np.random.default_rng(0))
        return {name: value.astype(dtype) if value.dtype.kind == "f" else value for name, value in inputs.items()}

    @property
    def _code(self) -> "_Code":
        edit = self.fault.change if self.fault and self.fault.kind == "code" else None
        return _compile(self.module, edit, self.scrambled)


def build(
    name: str, size: Size = "tiny", dtype: str = "float32", *, reference_dtype: str = "", scrambled: bool = False
) -> Case:
    """Set up a port from `DEVELOPMENT` or `HELD_OUT`. The reference has the port's dtype unless it is given its own."""
    os.environ.setdefault("KERAS_BACKEND", "jax")
    folder = "held_out" if name in HELD_OUT else "development"
    module = importlib.import_module(f"{__package__}.{folder}.{name}")
    return Case(name, module, module.REFERENCE.create(size, reference_dtype or dtype), dtype, scrambled)


@dataclass(frozen=True)
class _Code:
    namespace: dict[str, Any]
    words: dict[str, str]
    """The new word for each of the port's own, if it is scrambled."""


@functools.cache
def _compile(module: ModuleType, edit: Edit | None, scrambled: bool) -> _Code:
    if not edit and not scrambled:
        return _Code(vars(module), {})
    source = inspect.getsource(module).partition("\ndef map_weights(")[0]
    source = edit.apply(source) if edit else source
    source, words = scramble(source) if scrambled else (source, {})
    namespace = {"__name__": module.__name__}
    exec(compile(source, f"<variant of {module.__name__}>", "exec"), namespace)
    return _Code(namespace, words)
