"""The layers of one side as a run shows them: when each is called, and how it reads its weight."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from weightport.comparison.arrays.numerics import relative_error, single
from weightport.inference.layers import naming
from weightport.inference.layers.layer import Layer, Part, numbered
from weightport.inference.layers.side import described
from weightport.tensors.tensor import Tensor
from weightport.tracing.traces import Call, Trace, Weight


class Usage:
    """Which calls of a run use which tensors."""

    def __init__(self, trace: Trace, names: Mapping[str, str], values: Callable[[Weight], Tensor]) -> None:
        """`names` gives the side's name for each weight of the trace that it has."""
        self.trace, self._values = trace, values
        self._seen_axes: dict[str, str | None] = {}
        self._calls: dict[Weight, list[Call]] = {}
        self._addresses: dict[str, dict[tuple[int | None, ...], str]] = {}
        self._busy: set[int | None] = set()
        """The calls beneath which some call uses weights."""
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

    def source_layers(self, layers: Iterable[Layer]) -> list[Layer]:
        """A layer for each use, in the order of the calls, and then those never used."""
        placed = []
        for layer in layers:
            placed += [self._placed(layer, call) for call in self._uses(layer)] or [self._unplaced(layer)]
        return _in_order(placed, unplaced=len(self.trace.calls))

    def target_layers(self, layers: Iterable[Layer]) -> list[Layer]:
        """In the order of their first calls. Those that no module holds may be used at any time, so they come first."""
        placed = []
        for layer in layers:
            calls = self._uses(layer)
            placed.append(self._placed(layer, calls[0]) if calls else replace(self._unplaced(layer), is_loose=True))
        return _in_order(placed, unplaced=-1)

    def _unplaced(self, layer: Layer) -> Layer:
        return described(layer, self.trace.framework, "", None)

    def _uses(self, layer: Layer) -> Sequence[Call]:
        weight = layer.main.weight
        calls = self._calls.get(weight) or self._calls.get(Weight(weight.name), [])
        if layer.cell:
            return calls[:1]  # It is called at every step.
        if "length" in layer.parts:  # A parametrization is a module inside the one that uses its result.
            return [call for call in self.trace.calls if call.path == layer.name] or calls
        multiplying = {call.parent for call in calls if call.type == "product"}
        return [call for call in calls if call.index not in multiplying]

    def _placed(self, layer: Layer, call: Call) -> Layer:
        parts = {role: replace(part) for role, part in layer.parts.items()}
        stands_alone = call.index not in self._busy and len(call.weights) <= len(parts)
        is_own = call.type == "product" or stands_alone or (call.path == layer.name and bool(call.kind))
        layer = replace(layer, parts=parts, call=call, is_loose=bool(layer.cell) or not is_own)
        owner = self.trace.calls[call.parent] if call.type == "product" and call.parent is not None else call
        layer = described(layer, self.trace.framework, owner.type, call.kind if is_own else None)
        is_handwritten = call.type == "product" and call.kind == "linear"
        if is_handwritten and layer.series not in self._seen_axes:
            self._seen_axes[layer.series] = _axes_seen(self._values(layer.main.weight), call)
        return replace(layer, axes=self._seen_axes.get(layer.series) or layer.axes)


def _in_order(layers: Iterable[Layer], unplaced: int) -> list[Layer]:
    def place(layer: Layer) -> tuple[int, list[int]]:
        return layer.call.index if layer.call else unplaced, list(map(int, naming.NUMBER.findall(layer.name)))

    return numbered(sorted(layers, key=place))


def _axes_seen(weight: Tensor, product: Call) -> str | None:
    """Whether a hand-written product reads its weight's first axis or its last."""
    inputs, outputs = (next(iter(arrays.values()), None) for arrays in (product.inputs, product.outputs))
    if inputs is None or outputs is None or weight.ndim < 2 or not inputs.ndim:
        return None
    reads_first, reads_last = (inputs.shape[-1] == weight.shape[axis] for axis in (0, -1))
    if reads_first and reads_last and weight.ndim == 2 and inputs.shape == outputs.shape:
        x, y = (single(array.reshape(-1, array.shape[-1])[-1]) for array in (inputs, outputs))
        matrix = single(weight.numpy())
        return "io" if relative_error(x @ matrix, y) <= relative_error(matrix @ x, y) else "oi"
    return None if reads_first == reads_last else "io" if reads_first else "oi"
