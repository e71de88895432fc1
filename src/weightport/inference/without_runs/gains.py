"""Some norms multiply by `1 + weight`. With no run, only values tell: true gains are positive, and start at 1."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from weightport.comparison.arrays.numerics import single
from weightport.core.errors import FormatError
from weightport.inference.layers.layer import Layer, group
from weightport.inference.layers.side import Side
from weightport.inference.matches.match import Match

_MOST_READ = 64


@dataclass(frozen=True)
class Gains:
    source: Side
    target: Side
    may_be_less_one: bool
    """Whether the source's values would suit gains that are stored less 1."""
    seem_less_one: bool
    """Whether they suit nothing else."""

    @classmethod
    def of(cls, source: Side, target: Side) -> Gains:
        """A model stores all its gains in one way, so their evidence is pooled, whatever hints have taken."""
        layers = group((part for part in source.parts() if len(part.shape) == 1), cells=())
        gains = [layer for layer in layers if _is_gain(layer) and not _is_builtin(source, layer)]
        sample = gains[:: len(gains) // _MOST_READ + 1]
        vectors = [values for layer in sample if (values := _values(source, layer)) is not None]
        if not vectors:
            return cls(source, target, may_be_less_one=False, seem_less_one=False)
        pooled = np.concatenate(vectors)
        negative = float(np.mean(pooled < 0))
        is_possible = bool(np.mean(pooled < -1.05) <= 0.1 * negative)
        # Trained far from 0, such gains look much like plain ones. Only norms with no bias are known to get there.
        is_far = np.median(pooled) > 1.5 or negative > 0.02
        is_unclear = bool(is_far) and not any("bias" in layer.parts for layer in gains)
        is_centred = is_possible and negative > 0.2
        return cls(source, target, is_centred or (is_possible and is_unclear), is_centred)

    def shift(self, match: Match) -> int:
        """What most likely has to be added to the source's weight."""
        if not self._applies(match):
            return 0
        if self._starts_at_zero(match.first):
            return 0 if self.may_be_less_one else -1
        # A port's own norm may add 1 though it starts at 1, and small random test values are centred too.
        is_plain = _is_builtin(self.target, match.first) and "bias" not in match.first.parts
        return int(self.seem_less_one and is_plain)

    def is_in_doubt(self, match: Match) -> bool:
        return self._applies(match) and (self.may_be_less_one or self._starts_at_zero(match.first))

    def _applies(self, match: Match) -> bool:
        return len(match.sources) == len(match.targets) and all(map(_is_gain, (*match.sources, *match.targets)))

    def _starts_at_zero(self, layer: Layer) -> bool:
        values = None if _is_builtin(self.target, layer) else _values(self.target, layer)
        return values is not None and abs(float(values.mean())) < 0.5


def _is_gain(layer: Layer) -> bool:
    return len(layer.shape) == 1 and layer.size > 1 and not layer.is_loose and "mean" not in layer.parts


def _is_builtin(side: Side, layer: Layer) -> bool:
    """Whether it is a framework's own norm, and no subclass that might add 1."""
    name, kind = side.classes.get(layer.name, ("", None))
    return kind is not None and name.lower().removesuffix("alization") == kind.replace("_", "")


def _values(side: Side, layer: Layer) -> np.ndarray | None:
    weight = layer.main.weight
    try:
        return single(weight.select(side.tensors[weight.name]).numpy()).reshape(-1)
    except FormatError:
        return None  # An abstract model has no values.
