"""Mistakes that people make in ports.

A fault in code is an edit to the port's source, so the broken model carries no trace of it but its behaviour.
A fault in weights is a change to the hand mapping's result.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto

import ml_dtypes
import numpy as np

from benchmarks.ports.reference import Arrays

Damage = Callable[[Arrays], dict[str, np.ndarray | None]]
"""Takes the right weights and returns those to replace; None leaves a tensor as it was initialized."""


class Cause(StrEnum):
    TRANSPOSED = auto()
    RESHAPED = auto()
    SWAPPED_WEIGHTS = auto()
    SWAPPED_PARTS = auto()
    SWAPPED_LAYERS = auto()
    NEVER_LOADED = auto()
    SWAPPED_STATISTICS = auto()
    TRAINING_MODE = auto()
    DROPOUT = auto()
    EPSILON = auto()
    ACTIVATION = auto()
    ROPE_PAIRING = auto()
    ROPE_BASE = auto()
    PADDING = auto()
    ATTENTION_SCALE = auto()
    ATTENTION_MASK = auto()
    GAIN_OFFSET = auto()
    PRECISION = auto()


@dataclass(frozen=True)
class Edit:
    old: str
    new: str

    def apply(self, source: str) -> str:
        if source.count(self.old) != 1:
            raise ValueError(f"{self.old!r} occurs {source.count(self.old)} times in the port, not once.")
        return source.replace(self.old, self.new)


@dataclass(frozen=True)
class Fault:
    name: str
    path: str
    """The first module to run that holds the wrong weight or code; "" is the model itself."""
    cause: Cause | None
    """None where no listed cause is true."""
    change: Edit | Damage

    @property
    def kind(self) -> str:
        return "code" if isinstance(self.change, Edit) else "weights"


def changed(name: str, change: Callable[[np.ndarray], np.ndarray]) -> Damage:
    return lambda weights: {name: change(weights[name]).astype(weights[name].dtype)}


def transposed(name: str) -> Damage:
    return changed(name, lambda weight: weight.swapaxes(-1, -2))


def rounded(name: str, dtype: type = ml_dtypes.bfloat16) -> Damage:
    return changed(name, lambda weight: weight.astype(dtype))


def reordered(name: str, order: list[int], axis: int = 0) -> Damage:
    """Put the equal parts of a fused tensor in another order."""

    def reorder(weight: np.ndarray) -> np.ndarray:
        parts = np.split(weight, len(order), axis)
        return np.concatenate([parts[index] for index in order], axis)

    return changed(name, reorder)


def _under(prefix: str, weights: Arrays) -> list[str]:
    names = [name for name in weights if name == prefix or name.startswith((f"{prefix}.", f"{prefix}/"))]
    if not names:
        raise KeyError(prefix)
    return names


def never_loaded(prefix: str) -> Damage:
    """Skip a tensor, or all those of a module."""
    return lambda weights: dict.fromkeys(_under(prefix, weights))


def swapped(first: str, second: str) -> Damage:
    """Exchange two tensors, or all those of two modules."""

    def swap(weights: Arrays) -> Arrays:
        pairs = {name: second + name.removeprefix(first) for name in _under(first, weights)}
        return {a: weights[b] for a, b in pairs.items()} | {b: weights[a] for a, b in pairs.items()}

    return swap
