"""All that is known about the source or the target, as layers."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from weightport import frameworks
from weightport.comparison.arrays.numerics import relative_error, single
from weightport.core.names import natural_key
from weightport.frameworks.conventions import CONVENTIONS
from weightport.frameworks.conventions.forms import Leaf
from weightport.inference import layers as grouping
from weightport.inference import words
from weightport.inference.layers import Layer, Part
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.tensor import Tensor
from weightport.tracing.traces import Call, Trace, Weight


@dataclass(frozen=True)
class Side:
    tensors: Checkpoint
    ties: Mapping[str, str]
    """For each name of a tensor but its first, the first."""
    convention: str | None
    classes: Mapping[str, tuple[str, str | None]] = field(default_factory=dict)
    """The class and kind of each module of a live model, by path."""

    @classmethod
    def of_file(cls, checkpoint: Checkpoint) -> Side:
        return cls(checkpoint, {}, checkpoint.metadata.get(frameworks.CONVENTION_KEY))

    @classmethod
    def of_model(cls, model: Any) -> Side:
        checkpoint = frameworks.checkpoint(model)
        slots = [slot for slot in frameworks.Template(model).slots.values() if not slot.is_random_state]
        firsts: dict[Any, str] = {}
        ties = {slot.name: first for slot in slots if (first := firsts.setdefault(slot.tie, slot.name)) != slot.name}
        classes = {path: (type(module).__name__, frameworks.kind(module)) for path, module in frameworks.modules(model)}
        tensors = replace(checkpoint, tensors={slot.name: checkpoint[slot.name] for slot in slots})
        return cls(tensors, ties, checkpoint.metadata.get(frameworks.CONVENTION_KEY), classes)

    def parts(self, without: Collection[str] = ()) -> list[Part]:
        names = [name for name in self.tensors if name not in without]
        in_order = sorted(names, key=natural_key) if names == sorted(names) else names  # Most files sort as text.
        return [Part.stored(name, self.tensors[name]) for name in in_order]

    def layers(self, parts: Iterable[Part]) -> list[Layer]:
        """Layers in the order of declaration."""
        layers = grouping.group(parts)
        return [_described(layer, self.convention, *self.classes.get(layer.name, ("", None))) for layer in layers]


class Usage:
    """Which calls of a run use which tensors."""

    def __init__(self, trace: Trace, names: Mapping[str, str], values: Callable[[Weight], Tensor]) -> None:
        """`names` gives the side's name for each weight of the trace that it has."""
        self.trace, self._values = trace, values
        self._seen_axes: dict[str, str | None] = {}
        self._calls: dict[Weight, list[Call]] = {}
        self._addresses: dict[str, dict[tuple[int | None, ...], str]] = {}
        self._busy: set[int | None] = set()
        for call in reversed(trace.calls):
            if call.weights or call.index in self._busy:
                self._busy.add(call.parent)
        for call in trace.calls:
            for local, weight in call.weights.items():
                if weight.name in names and (call.type != "product" or local == "weight"):
                    self._note(call, local, weight, names[weight.name])

    def _note(self, call: Call, local: str, weight: Weight, name: str) -> None:
        self._calls.setdefault(Weight(name, weight.index), []).append(call)
        if call.type != "product" and name == weight.name:
            self._addresses.setdefault(name, {})[weight.index] = f"{call.path}.{local}".removeprefix(".")
        self._addresses.setdefault(name, {}).setdefault(weight.index, "")

    def sliced(self, parts: Iterable[Part]) -> list[Part]:
        """The parts under the names that the code gives them, with stacks cut as the run cut them."""
        result = []
        for part in parts:
            for index, address in self._addresses.get(part.weight.name, {(): ""}).items():
                shape = tuple(size for axis, size in enumerate(part.shape) if index[axis : axis + 1] in ((), (None,)))
                numbers = "".join(f"{position}." for position in index if position is not None)
                weight = Weight(part.weight.name, index)
                result.append(replace(part, weight=weight, shape=shape, address=numbers + (address or part.address)))
        return result

    def source_layers(self, parts: Iterable[Part]) -> list[Layer]:
        """A layer for each use, in the order of the calls, and then those never used."""
        placed = []
        for layer in grouping.group(parts):
            placed += [self._placed(layer, call) for call in self._uses(layer)] or [self._unplaced(layer)]
        return _in_order(placed, unplaced=len(self.trace.calls))

    def target_layers(self, parts: Iterable[Part]) -> list[Layer]:
        """In the order of their first calls. Those that no module holds may be used at any time, so they come first."""
        placed = []
        for layer in grouping.group(parts):
            calls = self._uses(layer)
            placed.append(self._placed(layer, calls[0]) if calls else replace(self._unplaced(layer), is_loose=True))
        return _in_order(placed, unplaced=-1)

    def _unplaced(self, layer: Layer) -> Layer:
        return _described(layer, self.trace.framework, "", None)

    def _uses(self, layer: Layer) -> Sequence[Call]:
        weight = layer.lead.weight
        calls = self._calls.get(weight) or self._calls.get(Weight(weight.name), [])
        if "length" in layer.parts:  # A parametrization is a module inside the one that uses its result.
            return [call for call in self.trace.calls if call.path == layer.name] or calls
        multiplying = {call.parent for call in calls if call.type == "product"}
        return [call for call in calls if call.index not in multiplying]

    def _placed(self, layer: Layer, call: Call) -> Layer:
        parts = {role: replace(part) for role, part in layer.parts.items()}
        stands_alone = call.index not in self._busy and len(call.weights) <= len(parts)
        is_own = call.type == "product" or stands_alone or (call.path == layer.name and bool(call.kind))
        layer = replace(layer, parts=parts, call=call, is_loose=not is_own)
        owner = self.trace.calls[call.parent] if call.type == "product" and call.parent is not None else call
        layer = _described(layer, self.trace.framework, owner.type, call.kind if is_own else None)
        is_handwritten = call.type == "product" and call.kind == "linear"
        if is_handwritten and layer.series not in self._seen_axes:
            self._seen_axes[layer.series] = _axes_seen(self._values(layer.lead.weight), call)
        return replace(layer, axes=self._seen_axes.get(layer.series) or layer.axes)


def _in_order(layers: Iterable[Layer], unplaced: int) -> list[Layer]:
    def place(layer: Layer) -> tuple[int, list[int]]:
        return layer.call.index if layer.call else unplaced, list(map(int, words.NUMBER.findall(layer.name)))

    return grouping.numbered(sorted(layers, key=place))


def _axes_seen(weight: Tensor, product: Call) -> str | None:
    """Whether a hand-written product reads its weight's first axis or its last."""
    inputs, outputs = (next(iter(arrays.values()), None) for arrays in (product.inputs, product.outputs))
    if inputs is None or outputs is None or weight.ndim < 2 or not inputs.ndim:
        return None
    reads_first, reads_last = (inputs.shape[-1] == weight.shape[axis] for axis in (0, -1))
    if reads_first and reads_last and weight.ndim == 2 and inputs.shape == outputs.shape:
        x, y = (single(array.reshape(-1, array.shape[-1])[-1]) for array in (inputs, outputs))
        matrix = single(weight.numpy())
        return "io" if relative_error(x @ matrix, y) < relative_error(matrix @ x, y) else "oi"
    return None if reads_first == reads_last else "io" if reads_first else "oi"


def _described(layer: Layer, convention: str | None, class_name: str, kind: str | None) -> Layer:
    leaf = re.split(r"[./]", layer.lead.address)[-1]
    if not kind and layer.rank == 2 and leaf.startswith("embedding"):
        kind = "embedding"
    if convention not in CONVENTIONS:
        convention = "linen" if leaf in ("kernel", "w") else "torch"
    sort = f"{class_name} {kind} {'' if layer.is_loose else leaf} {len(layer.shape)}"
    return replace(layer, kind=kind, axes=_axes(layer, convention, kind), sort=sort)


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
