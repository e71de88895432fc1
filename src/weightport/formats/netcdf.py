"""Classic NetCDF (CDF-1, 2 and 5): a header, the fixed variables, then the record variables interleaved.

NetCDF-4 is HDF5, and is read there.
"""

from dataclasses import dataclass
from math import prod
from struct import Struct
from typing import Any

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.limits import MAX_RANK, check_limit
from weightport.formats.binary.cursor import Cursor
from weightport.formats.common import attribute_text
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras, Opaque
from weightport.tensors.regions import Shape, row_major_strides
from weightport.tensors.strided import stored
from weightport.tensors.tensor import Tensor

_TYPE_NAMES = "int8 uint8 int16 int32 float32 float64 uint8 uint16 uint32 int64 uint64"
_TYPES = {code: DTYPES[name] for code, name in enumerate(_TYPE_NAMES.split(), 1)}
_CHARACTER = 2
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
_U32, _U64 = Struct(">I"), Struct(">Q")


@dataclass(frozen=True)
class _Variable:
    name: str
    shape: Shape
    """A first size of 0 stands for the records."""
    code: int
    offset: int

    @property
    def has_records(self) -> bool:
        return self.shape[:1] == (0,)

    @property
    def record_bytes(self) -> int:
        return prod(self.shape[1:]) * _TYPES[self.code].itemsize


def read(file: File, request: Request) -> Checkpoint:
    header = _Header(file)
    recorded = [variable for variable in header.variables if variable.has_records]
    # Each variable's part of a record is padded to four bytes, unless it is the only one.
    sizes = [variable.record_bytes for variable in recorded]
    record_bytes = sum(size + -size % 4 for size in sizes) if sizes[1:] else sum(sizes)
    records = header.records
    if records is None:
        records = (file.size - recorded[0].offset) // record_bytes if record_bytes else 0
    tensors: dict[str, Tensor] = {}
    extras = Extras()
    for variable in header.variables:
        name, shape, type, strides = variable.name, variable.shape, _TYPES[variable.code], None
        if name in tensors:
            raise header.damaged(f"two variables have the name {name!r}")
        if variable.has_records:
            shape, strides = (records, *shape[1:]), (record_bytes, *row_major_strides(shape[1:], type.itemsize))
        offset = variable.offset if prod(shape) else 0
        tensor = stored(file, name, offset, shape, type, strides=strides, big_endian=True)
        if variable.code == _CHARACTER:
            extras[name] = Opaque("array of characters")
        else:
            tensors[name] = tensor
    return Checkpoint(tensors, "netcdf", header.attributes, extras)


class _Header(Cursor):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        version = self.take(4)[3]
        self._count = _U64 if version == 5 else _U32
        self._offset = _U32 if version == 1 else _U64
        records = self.number(self._count)
        # All bits set: the file was streamed, and its size tells.
        self.records = None if records == (1 << 8 * self._count.size) - 1 else records
        self._dimensions = [(self._name(), self.number(self._count))[1] for _ in self._list(_DIMENSIONS)]
        self.attributes: dict[str, str] = {}
        self._read_attributes("")
        self.variables = [self._variable() for _ in self._list(_VARIABLES)]

    def _list(self, tag: int) -> range:
        found, count = self.number(_U32), self.number(self._count)
        if found != tag and (found or count):
            raise self.damaged("a list in its header is malformed")
        return self.expect(count)

    def _padded(self, size: int) -> bytes:
        return self.take(size + -size % 4)[:size]

    def _name(self) -> str:
        return self._padded(self.number(self._count)).decode(errors="backslashreplace")

    def _type(self, name: str) -> tuple[int, DType]:
        code = self.number(_U32)
        if code not in _TYPES:
            raise self.damaged(f"{name!r} has the unknown type {code}")
        return code, _TYPES[code]

    def _read_attributes(self, prefix: str) -> None:
        for _ in self._list(_ATTRIBUTES):
            name = prefix + self._name()
            code, type = self._type(name)
            value: Any = self._padded(len(self.expect(self.number(self._count))) * type.itemsize)
            if code != _CHARACTER:
                value = np.frombuffer(value, type.carrier.newbyteorder(">"))
            self.attributes[name] = attribute_text(value)

    def _variable(self) -> _Variable:
        name, rank = self._name(), self.number(self._count)
        check_limit(rank, MAX_RANK, f"axes of {name!r}", self.file.name)
        axes = [self.number(self._count) for _ in range(rank)]
        if any(axis >= len(self._dimensions) for axis in axes):
            raise self.damaged(f"{name!r} has a dimension that the file lacks")
        self._read_attributes(f"{name}:")
        code, _ = self._type(name)
        self.skip(self._count.size)  # Its size in bytes, which overflows for large variables.
        return _Variable(name, tuple(self._dimensions[axis] for axis in axes), code, self.number(self._offset))
