"""One TensorProto: raw bytes, a typed list, or a place in another file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from math import prod

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError
from weightport.core.optional import require
from weightport.formats.binary import protobuf
from weightport.formats.binary.cursor import Cursor
from weightport.formats.binary.protobuf import Field
from weightport.formats.common import check_size
from weightport.storage.files import File
from weightport.tensors.derived import Computed
from weightport.tensors.strided import check_shape, stored
from weightport.tensors.tensor import Tensor

_TYPE_NAMES = (
    "- float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 complex128 "
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu "
    "uint2 int2 float6_e2m3fn float6_e3m2fn"
)
_TYPES = dict(enumerate(_TYPE_NAMES.split()))
_BIT_PACKED = {"uint4", "int4", "float4_e2m1fn", "uint2", "int2", "float6_e2m3fn", "float6_e3m2fn"}

_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
# A packed list of floats or doubles has the same bytes as raw data.
_FLOAT_LISTS = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}


@dataclass(slots=True)
class Initializer:
    start: int
    size: int
    name: str = ""
    shape: tuple[int, ...] = ()
    code: int = 0
    is_external: bool = False
    external: dict[str, str] = field(default_factory=dict)
    data: dict[int, Field | None] = field(default_factory=dict)
    """The other fields, by number; None for one that comes in pieces."""

    @property
    def type_name(self) -> str:
        return _TYPES.get(self.code, "")


def parse_initializer(cursor: Cursor, message: Field) -> Initializer:
    entry = Initializer(cursor.position, message.value)
    dims: list[int] = []
    for found in protobuf.children(cursor, message):
        if found.number == _DIMS:
            cursor.admit(1)
            dims += protobuf.integers(cursor, found)
        elif found.number == _DATA_TYPE:
            entry.code = found.value
        elif found.number == _NAME:
            entry.name = protobuf.text(cursor, found)
        elif found.number == _EXTERNAL_DATA:
            entry.external |= parse_pair(cursor, found)
        elif found.number == _DATA_LOCATION:
            entry.is_external = found.value == 1
        else:
            entry.data[found.number] = None if found.number in entry.data else found
    entry.shape = tuple(dims)
    return entry


def parse_pair(cursor: Cursor, message: Field) -> dict[str, str]:
    texts = {found.number: protobuf.text(cursor, found) for found in protobuf.children(cursor, message)}
    return {texts.get(1, ""): texts.get(2, "")}


def tensor_of(entry: Initializer, file: File, open_beside: Callable[[str], File]) -> Tensor:
    name, shape, type = entry.name, entry.shape, DTYPES.get(entry.type_name)
    if type is None:
        raise FormatError(f"{file.name}: tensor {name!r} has the unknown data type {entry.code}.")
    check_shape(shape, file.name, name)
    inline = entry.data.get(_RAW_DATA if _RAW_DATA in entry.data else _FLOAT_LISTS.get(type.name, 0))
    if entry.is_external:
        home = open_beside(entry.external.get("location", ""))
        offset, size = _external_range(entry, home)
    elif inline and inline.end:
        home, offset, size = file, inline.end - inline.value, inline.value
    else:
        return _decoded(entry, type, file)
    if type.name in _BIT_PACKED:
        return _decoded(entry, type, file, stored(home, name, offset, (size,), DTYPES["uint8"]))
    home.require(offset, size, f"tensor {name!r}")
    check_size(shape, type, size, home.name, name)
    return stored(home, name, offset, shape, type)


def _external_range(entry: Initializer, home: File) -> tuple[int, int]:
    """Without a length, the data runs to the end of its file."""
    try:
        offset = int(entry.external.get("offset", 0))
        return offset, int(entry.external.get("length", 0)) or (home.size - offset if prod(entry.shape) else 0)
    except ValueError as error:
        raise FormatError(f"The place of tensor {entry.name!r} in {home.name} is malformed: {error}.") from error


def _decoded(entry: Initializer, type: DType, file: File, *raw: Tensor) -> Tensor:
    message = stored(file, entry.name, entry.start, (entry.size,), DTYPES["uint8"])
    return _Decoded(partial(_decode, file.name, entry.name, prod(entry.shape)), [message, *raw], entry.shape, type)


class _Decoded(Computed):
    """Values that ONNX keeps as varints, or several to a byte. Only decoding them shows whether they are all there."""

    __slots__ = ()

    @property
    def fallible(self) -> bool:
        return True


def _decode(where: str, name: str, count: int, message: np.ndarray, raw: np.ndarray | None = None) -> np.ndarray:
    onnx = require("onnx", extra="onnx", purpose=f"Tensor {name!r} of {where}")
    try:
        proto = onnx.TensorProto.FromString(message.tobytes())
        proto.data_location = onnx.TensorProto.DEFAULT  # The library is to open no file.
        if raw is not None:
            proto.raw_data = raw.tobytes()
        return onnx.numpy_helper.to_array(proto).reshape(count)
    except Exception as error:  # Protobuf's and NumPy's errors share no other base.
        raise FormatError(f"{where} is damaged: tensor {name!r} cannot be decoded: {error}.") from error
