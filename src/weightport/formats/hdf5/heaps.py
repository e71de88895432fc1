"""HDF5 keeps its strings in heaps, whose sizes its library trusts. We check them as the library reads.

A damaged size in a heap makes it loop forever. A damaged length in a reference to one makes it fill up to 4 GB.
"""

import io
import re
from math import prod
from struct import Struct
from typing import Any

from weightport.formats.binary.cursor import Cursor
from weightport.storage.files import File

_SIGNATURE = b"GCOL\1"
_HEAP, _OBJECT = Struct("<8xQ"), Struct("<H6xQ")
# How an attribute starts: its version, and the sizes of its name, its type and its shape.
_ATTRIBUTE = re.compile(rb"[\x01-\x03](?=\0[^\0]\0[^\0]\0[^\0]\0)")
_ATTRIBUTE_SIZES = Struct("<BxHHH")
# A type of variable length, whose values are references of 16 bytes; then the size of its elements.
_VARIABLE_TYPE = re.compile(rb"[\x19\x29\x39\x49\x59]...\x10\0\0\0....(....)", re.DOTALL)
_REFERENCE = Struct("<I12x")


class CheckedStream(io.BufferedReader):
    """The file object from which the library reads. Turn off `is_checking` once only numbers are left to read."""

    def __init__(self, file: File) -> None:
        stream: Any = file.stream()
        super().__init__(stream.detach(), 1 << 14)
        self.is_checking = True
        self._file = file

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer)
        if self.is_checking and bytes(memoryview(buffer)[: len(_SIGNATURE)]) == _SIGNATURE:
            _check_heap(Cursor(self._file, start))
        elif self.is_checking:
            first = max(0, start - _ATTRIBUTE_SIZES.size)  # One may have begun in the last read.
            for found in _ATTRIBUTE.finditer(data := self._at(first, start + count - first)):
                self._check_attribute(first + found.start(), *_ATTRIBUTE_SIZES.unpack_from(data, found.start()))
            self.seek(start + count)
        return count

    def _check_attribute(self, start: int, version: int, *sizes: int) -> None:
        name_size, type_size, shape_size = (size + -size % 8 if version == 1 else size for size in sizes)
        type_at = start + _ATTRIBUTE_SIZES.size + (version == 3) + name_size
        description = self._at(type_at, type_size + shape_size).ljust(type_size + 8)
        if type := _VARIABLE_TYPE.match(description):
            shape = description[type_size:]
            axes = shape[8 if shape[0] == 1 else 4 :][: 8 * shape[1]]
            is_empty = shape[0] == 2 and shape[3] == 2
            count = (
                0 if is_empty else prod(int.from_bytes(axes[at : at + 8], "little") for at in range(0, len(axes), 8))
            )
            self.check_references(type_at + type_size + shape_size, count, int.from_bytes(type[1], "little"))

    def check_references(self, start: int, count: int, element_size: int = 1) -> None:
        """Refuse references to strings that the file cannot hold."""
        size = count * _REFERENCE.size
        if start + size <= self._file.size:  # Or else the library refuses them itself.
            longest = max(_REFERENCE.iter_unpack(self._at(start, size)), default=(0,))[0]
            if longest * element_size > self._file.size:
                raise Cursor(self._file, start).damaged("a string is longer than the file")

    def _at(self, offset: int, size: int) -> bytes:
        self.seek(offset)
        return self.read(size)


def _check_heap(cursor: Cursor) -> None:
    end = cursor.position + cursor.number(_HEAP)
    while cursor.position + _OBJECT.size <= end:
        number, size = _OBJECT.unpack(cursor.take(_OBJECT.size))
        # Object 0 is the free space, and its size includes its header.
        rest = size + -size % 8 if number else size - _OBJECT.size
        if not 0 <= rest <= end - cursor.position:
            raise cursor.damaged("a heap of strings is malformed")
        cursor.skip(rest)
