"""Follows weights through transposes, reshapes, casts and the slicing of a stack, to where they are multiplied."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from weightport.tracing import values
from weightport.tracing.recorders.base import Tap
from weightport.tracing.recording import Recording, Site
from weightport.tracing.stacks import is_slice

_PRODUCT_KINDS = ("linear", "conv", "conv_transpose", "depthwise_conv")


@dataclass(frozen=True)
class Origin:
    """An array that holds values of the weight `name`. Keeping it alive keeps its id its own."""

    array: Any
    name: str
    layer: Any
    """The whole weight, or the last slice of it that this array was made from."""


class Products:
    def __init__(self, recording: Recording, weights: Mapping[str, Any]) -> None:
        self.recording = recording
        self._weights = weights
        self._origins = {id(array): Origin(array, name, array) for name, array in reversed(list(weights.items()))}
        self._thread = threading.get_ident()

    def moved(self, source: Any, result: Any) -> None:
        """Note that `result` has values of `source`, rearranged, cast or cut down."""
        origin = self._origins.get(id(source))
        if origin is not None and values.is_array(result) and id(result) not in self._origins:
            stack, shape = tuple(origin.layer.shape), tuple(result.shape)
            layer = result if prod(shape) < prod(stack) and is_slice(shape, stack) else origin.layer
            self._origins[id(result)] = Origin(result, origin.name, layer)

    def is_weight(self, array: Any) -> bool:
        """Whether the array has all the values of a weight, or of one layer of it."""
        origin = self._origins.get(id(array))
        return origin is not None and prod(array.shape) == prod(origin.layer.shape)

    def is_wanted(self, operands: Sequence[Any]) -> bool:
        """Whether this is a product of one weight and one activation that no module's call shows already."""
        current = self.recording.current
        if threading.get_ident() != self._thread or (current is not None and current.site.kind in _PRODUCT_KINDS):
            return False
        return sorted(map(self.is_weight, operands)) == [False, True]

    def record(self, tap: Tap, kind: str, x: Any, result: Any, weight: Any, bias: Any = None) -> None:
        operands = {"weight": weight, "bias": bias}
        origins = {local: self._origins[id(array)] for local, array in operands.items() if self.is_weight(array)}
        holdings = {local: origin.name for local, origin in origins.items()}
        sliced = {o.name: o.layer for o in origins.values() if o.layer is not self._weights[o.name]}
        site = Site(None, holdings["weight"], "product", kind, "__call__", {}, holdings)
        self.recording.stop_at_limit()
        tap.send(Recording.enter, site, {"x": x}, sliced)
        tap.send(Recording.leave, site, {"": result})

    def called(self, tap: Tap, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """Take note of a call of a torch or MLX function, whose names are much the same."""
        if name in MOVES and args:
            self.moved(args[0], result)
        elif name in PRODUCTS:
            arrays = list(tap.arrays_in((args, kwargs)).values())
            bias = arrays.pop(0) if name == "addmm" else arrays.pop() if name != "einsum" and arrays[2:] else None
            if self.is_wanted(arrays):
                x, weight = sorted(arrays, key=self.is_weight)
                self.record(tap, PRODUCTS[name], x, result, weight, bias)


MOVES = frozenset(
    {"T", "mT", "t", "transpose", "swapaxes", "permute", "moveaxis", "movedim"}
    | {"reshape", "view", "flatten", "squeeze", "unsqueeze", "expand_dims", "contiguous", "__getitem__"}
    | {"astype", "to", "type_as", "float", "half", "bfloat16", "double", "data", "detach"}
)
PRODUCTS = {
    **dict.fromkeys(("__matmul__", "matmul", "mm", "addmm", "linear", "einsum", "tensordot"), "linear"),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "conv_general"), "conv"),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), "conv_transpose"),
}
