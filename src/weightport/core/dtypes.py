"""Element types, described without ml_dtypes: importing it takes longer than most conversions."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from weightport.core.errors import FormatError

Kind = Literal["bool", "int", "float", "complex", "packed"]


@dataclass(frozen=True)
class DType:
    """An element type under its NumPy or ml_dtypes name. A packed type keeps `block` elements in `itemsize` bytes."""

    name: str
    kind: Kind
    itemsize: int
    block: int = 1

    @cached_property
    def is_native(self) -> bool:
        """Whether NumPy knows the type without ml_dtypes."""
        return self.name in _NATIVE

    @cached_property
    def carrier(self) -> np.dtype:
        """The dtype of the arrays in which such values are moved: their own, or unsigned integers of their size."""
        return np.dtype(self.name if self.is_native else f"u{self.itemsize}")

    @cached_property
    def numpy(self) -> np.dtype:
        if self.is_native:
            return self.carrier
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))

    def __reduce__(self) -> tuple[Any, ...]:
        # Without what is cached, so that equal types pickle alike.
        return DType, (self.name, self.kind, self.itemsize, self.block)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DType) and self.name == other.name)

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name


def _family(kind: Kind, sizes: dict[int, str]) -> dict[str, DType]:
    return {name: DType(name, kind, size) for size, names in sizes.items() for name in names.split()}


_NATIVE = {
    **_family("bool", {1: "bool"}),
    **_family("int", {1: "int8 uint8", 2: "int16 uint16", 4: "int32 uint32", 8: "int64 uint64"}),
    **_family("float", {2: "float16", 4: "float32", 8: "float64"}),
    **_family("complex", {8: "complex64", 16: "complex128"}),
}
DTYPES = {
    **_NATIVE,
    **_family("int", {1: "int2 uint2 int4 uint4"}),
    **_family(
        "float",
        {
            2: "bfloat16",
            1: "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float8_e4m3b11fnuz "
            "float8_e4m3 float8_e3m4 float6_e2m3fn float6_e3m2fn float4_e2m1fn",
        },
    ),
}
PACKED_FLOAT4 = DType("F4", "packed", itemsize=1, block=2)
_SHORT_NAMES = {
    "bf16": "bfloat16",
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32"), "float32"),
    **dict.fromkeys(("f64", "fp64", "double"), "float64"),
}


def dtype_of(value: Any) -> DType:
    """The type that a name, a NumPy or JAX type, or a torch or MLX dtype stands for."""
    if isinstance(value, DType):
        return value
    if isinstance(value, np.dtype):
        return _of_numpy(value)
    return _named((value.__name__ if isinstance(value, type) else str(value)).rpartition(".")[2].lower())


@cache  # NumPy takes microseconds to spell a dtype's name.
def _of_numpy(dtype: np.dtype) -> DType:
    return _named(dtype.name)


def _named(name: str) -> DType:
    found = DTYPES.get(_SHORT_NAMES.get(name, name))
    if found is None:
        raise FormatError(f"{name!r} is not a tensor dtype. The usual ones are float32, float16 and bfloat16.")
    return found
