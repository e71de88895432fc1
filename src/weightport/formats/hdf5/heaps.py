"""HDF5's library loops forever on a heap of strings in which one size is damaged, so we check each heap first."""

import io
from struct import Struct
from typing import Any

from weightport.formats.cursor import Cursor
from weightport.storage.files import File

_SIGNATURE = b"GCOL\1"
_HEAP, _OBJECT = Struct("<8xQ"), Struct("<H6xQ")


class CheckedStream(io.BufferedReader):
    """The file object from which the library reads."""

    def __init__(self, file: File) -> None:
        stream: Any = file.stream()
        super().__init__(stream.detach(), 1 << 14)
        self._file = file

    def readinto(self, buffer: Any) -> int:
        start = self.tell()
        count = super().readinto(buffer)
        if bytes(memoryview(buffer)[: len(_SIGNATURE)]) == _SIGNATURE:
            _check_heap(Cursor(self._file, start))
        return count


def _check_heap(cursor: Cursor) -> None:
    end = cursor.position + cursor.number(_HEAP)
    while cursor.position + _OBJECT.size <= end:
        number, size = _OBJECT.unpack(cursor.take(_OBJECT.size))
        # Object 0 is the free space, and its size includes its header.
        rest = size + -size % 8 if number else size - _OBJECT.size
        if not 0 <= rest <= end - cursor.position:
            raise cursor.damaged("a heap of strings is malformed")
        cursor.skip(rest)
