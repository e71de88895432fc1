"""HDF5 keeps its strings in heaps, whose sizes its library trusts. We check them as the library reads.

A damaged size in a heap makes it loop forever. A damaged length in a reference to one makes it fill up to 4 GB.
"""

import io
import re
from struct import Struct
from typing import Any

from weightport.formats.binary.cursor import Cursor
from weightport.storage.files import File

_SUPERBLOCK, _SIGNATURE = b"\x89HDF", b"GCOL\1"
_HEAP, _OBJECT = Struct("<8xQ"), Struct("<H6xQ")
# The top byte of a length of 64 MiB or more, then what may be a heap's address and a string's number in it.
_LONG_REFERENCE = re.compile(rb"[\x04-\xff](?<=(....))(?=(.{5})\0\0\0(?!\0\0)..\0\0)", re.DOTALL)


class CheckedStream(io.BufferedReader):
    """The file object from which the library reads. Turn off `is_checking` once only numbers are left to read."""

    def __init__(self, file: File) -> None:
        stream: Any = file.stream()
        super().__init__(stream.detach(), 1 << 14)
        self.is_checking = True
        self._file = file
        self._base = next((at for at in (0, 512, 1024, 2048) if self._has(at, _SUPERBLOCK)), 0)
        self._without_heap: set[bytes] = set()

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer)
        if self.is_checking:
            data = bytes(buffer)
            if data.startswith(_SIGNATURE):
                _check_heap(Cursor(self._file, start))
            else:
                self._check_references(data, start)
        return count

    def _check_references(self, data: bytes, start: int) -> None:
        for length, address in _LONG_REFERENCE.findall(data):
            if address in self._without_heap or int.from_bytes(length, "little") <= self._file.size:
                continue
            if self._has(self._base + int.from_bytes(address, "little"), _SIGNATURE):
                raise Cursor(self._file, start).damaged("a string is longer than the file")
            self._without_heap.add(address)

    def _has(self, offset: int, signature: bytes) -> bool:
        return offset + len(signature) <= self._file.size and self._file.read(offset, len(signature)) == signature


def _check_heap(cursor: Cursor) -> None:
    end = cursor.position + cursor.number(_HEAP)
    while cursor.position + _OBJECT.size <= end:
        number, size = _OBJECT.unpack(cursor.take(_OBJECT.size))
        # Object 0 is the free space, and its size includes its header.
        rest = size + -size % 8 if number else size - _OBJECT.size
        if not 0 <= rest <= end - cursor.position:
            raise cursor.damaged("a heap of strings is malformed")
        cursor.skip(rest)
