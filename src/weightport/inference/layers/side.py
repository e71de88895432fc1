"""All that is known about the source or the target, as layers."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from weightport import frameworks
from weightport.core.names import natural_key
from weightport.frameworks.conventions import CONVENTIONS
from weightport.frameworks.conventions.forms import Leaf
from weightport.inference.layers.layer import Layer, Part
from weightport.tensors.checkpoint import Checkpoint


@dataclass(frozen=True)
class Side:
    tensors: Checkpoint
    ties: Mapping[str, str]
    """For each name of a tensor but its first, the first."""
    convention: str | None
    classes: Mapping[str, tuple[str, str | None]] = field(default_factory=dict)
    """The class and kind of each module of a live model, by path."""
    random_state: Collection[str] = ()
    """The tensors that are no weights, such as the keys for dropout."""

    @classmethod
    def of_file(cls, checkpoint: Checkpoint) -> Side:
        return cls(checkpoint, {}, checkpoint.metadata.get(frameworks.CONVENTION_KEY))

    @classmethod
    def of_model(cls, model: Any, checkpoint: Checkpoint) -> Side:
        slots = frameworks.Template(model).slots.values()
        random_state = {slot.name for slot in slots if slot.is_random_state}
        firsts: dict[Any, str] = {}
        ties = {slot.name: first for slot in slots if (first := firsts.setdefault(slot.tie, slot.name)) != slot.name}
        classes = {path: (type(module).__name__, frameworks.kind(module)) for path, module in frameworks.modules(model)}
        return cls(checkpoint, ties, checkpoint.metadata.get(frameworks.CONVENTION_KEY), classes, random_state)

    @property
    def weights(self) -> Checkpoint:
        weights = {name: tensor for name, tensor in self.tensors.items() if name not in self.random_state}
        return replace(self.tensors, tensors=weights)

    def parts(self, without: Collection[str] = ()) -> list[Part]:
        names = [name for name in self.tensors if name not in without and name not in self.random_state]
        in_order = sorted(names, key=natural_key) if names == sorted(names) else names  # Most files sort as text.
        return [Part.stored(name, self.tensors[name]) for name in in_order]

    def described(self, layers: Iterable[Layer]) -> list[Layer]:
        """The layers with what their classes and the framework say of them."""
        return [described(layer, self.convention, *self.classes.get(layer.name, ("", None))) for layer in layers]


def described(layer: Layer, convention: str | None, class_name: str, kind: str | None) -> Layer:
    leaf = re.split(r"[./]", layer.main.address)[-1]
    if not kind and layer.rank == 2 and leaf.startswith("embedding"):
        kind = "embedding"
    if convention not in CONVENTIONS:
        convention = "linen" if leaf in ("kernel", "w") else "torch"
    class_key = f"{class_name} {kind} {'' if layer.is_loose else leaf} {len(layer.shape)}"
    return replace(layer, kind=kind, axes=_axes(layer, convention, kind), class_key=class_key)


def _axes(layer: Layer, convention: str, kind: str | None) -> str:
    shape = layer.shape
    if kind == "embedding":
        return "oi"
    bias = prod(layer.parts["bias"].shape) if "bias" in layer.parts else None
    if len(shape) == 2 and shape[0] != shape[1] and bias in shape:
        return "oi" if bias == shape[0] else "io"
    has_kernel = "conv" in kind if kind else not layer.is_loose and (len(shape) > 3 or "convolution" in layer.words)
    if has_kernel and 2 < len(shape) <= 5:
        stored = _weight_leaf(convention, "conv_transpose" if kind == "conv_transpose" else "conv")
        kernel = "dhw"[5 - len(shape) :]
        return stored.axes.replace("k", kernel.upper() if stored.flipped else kernel)
    is_table = layer.is_loose and bool(layer.words & {"embedding", "position", "token"})
    return "" if layer.rank < 2 or is_table else _weight_leaf(convention, "linear").axes


def _weight_leaf(convention: str, kind: str) -> Leaf:
    return next(form.leaves[0] for form in CONVENTIONS[convention].forms if form.name == kind)
