"""Values that come from no tensor."""

from math import prod
from typing import Any, Literal

import numpy as np

from weightport.core.dtypes import DTYPES
from weightport.recipes.context import Context
from weightport.recipes.ops.base import BuiltinOp, Integer, Op
from weightport.recipes.ops.values import dtype_named
from weightport.storage.checksums import xxh3
from weightport.tensors import derived
from weightport.tensors.casts import cast
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

_MAX_RANDOM_VALUES = 1 << 30  # They are drawn at once.


class Extra(Tensor):
    """A value that is not a tensor, such as an empty subtree, passing through a recipe as if it were one."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        super().__init__((), DTYPES["bool"])
        self.value = value


@Op.register
class Init(BuiltinOp, frozen=True):
    """Make zeros, ones, seeded normal values or an empty subtree.

    Shape and dtype default to those of the tensor that the rule reads.
    """

    name = "init"
    kind: Literal["zeros", "ones", "normal", "empty"]
    shape: list[Integer] | None = None
    dtype: str | None = None
    std: float | str = 1.0
    seed: Integer = 0

    def count(self, inputs: int, outputs: int) -> int:
        return 1

    def apply_group(self, tensors: list[Tensor], context: Context) -> list[Tensor]:
        if self.kind == "empty":
            return [Extra({})]
        if self.shape is None and not tensors:
            raise ValueError("it needs a shape, or a tensor to `read` one from")
        shape = tensors[0].shape if self.shape is None else tuple(map(context.integer, self.shape))
        type = tensors[0].type if tensors else DTYPES["float32"]
        if self.dtype is not None:
            type = dtype_named(self.dtype, context)
        if self.kind == "normal":
            return [cast(self._normal(shape, context), type, context.name, context.environment.overflow)]
        constant = InMemory(np.broadcast_to(np.uint8(self.kind == "ones"), shape))
        return [cast(constant, type, context.name)]

    def _normal(self, shape: tuple[int, ...], context: Context) -> Tensor:
        if not 0 <= prod(shape) <= _MAX_RANDOM_VALUES:
            raise ValueError(f"it draws at most {_MAX_RANDOM_VALUES:,} values")
        std = float(context.value(self.std))
        # Each match of each rule has its own stream, so that layers of one shape differ.
        stream = xxh3(memoryview(repr((context.memo.rule, sorted(context.captures.items()))).encode()))
        seeds = np.random.SeedSequence([context.integer(self.seed), stream])

        def draw() -> np.ndarray:
            return np.random.default_rng(seeds).standard_normal(shape, np.float32) * std

        return derived.Computed(draw, [], shape, DTYPES["float32"])
