"""Reading a header piece by piece, where it is strewn between the tensors or its length is not known."""

import re
from struct import Struct
from typing import Any, BinaryIO

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from weightport.storage.files import File

MAX_VALUES = 2_000_000  # A tensor takes between one and ten.

_FIRST_WINDOW, _LAST_WINDOW = 1 << 12, 1 << 20
_LOOKAHEAD = 512
_MAX_BYTES_COUNTED_AHEAD = 4 * MAX_HEADER_BYTES

SAMPLE_TENSORS = 10_000


class Cursor:
    """A position in a file. It reads ahead while the pieces lie close together, and never reads what is skipped."""

    def __init__(self, file: File, position: int = 0, max_values: int = MAX_VALUES) -> None:
        self.file = file
        self.position = position
        self._window = b""
        self._start = self._stop = position
        self._values, self._max_values = 0, max_values
        self._long_bytes = self._tensors = 0

    def byte(self) -> int:
        if self.position >= self._stop:
            self._load(1)
        self.position += 1
        return self._window[self.position - self._start - 1]

    def take(self, size: int) -> bytes:
        if self.position + size > self._stop:
            self._load(size)
        at = self.position - self._start
        self.position += size
        return self._window[at : at + size]

    def peek(self, size: int) -> bytes:
        """Up to `size` of the next bytes."""
        data = self.take(min(size, self.file.size - self.position))
        self.position -= len(data)
        return data

    def match(self, pattern: re.Pattern[bytes]) -> re.Match[bytes] | None:
        """Pass over the next bytes if they fit `pattern`, which is sure to see only 512 of them."""
        if self.position + _LOOKAHEAD > self._stop < self.file.size:
            self._load(0)
        found = pattern.match(self._window, self.position - self._start)
        if found:
            self.position = self._start + found.end()
        return found

    def seek(self, position: int) -> None:
        self.position = position
        if position < self._start:
            self._window, self._start, self._stop = b"", position, position

    def text(self, size: int) -> str:
        try:
            return self.take(size).decode()
        except UnicodeDecodeError:
            raise self.damaged("a name is not UTF-8") from None

    def number(self, layout: Struct) -> Any:
        return layout.unpack(self.take(layout.size))[0]

    def varint(self) -> int:
        value = self.byte()
        if value < 0x80:
            return value
        value &= 0x7F
        for shift in range(7, 70, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self.damaged("a number has no end")

    def skip(self, size: int, tensor: str | None = None) -> int:
        """Pass over `size` bytes of the header, or of the tensor with this name, and say where they start."""
        start = self.position
        if size < 0 or start + size > self.file.size:
            self.file.require(start, size, "its header" if tensor is None else f"tensor {tensor!r}")
        self.position += size
        return start

    def admit(self, count: int) -> None:
        """Count values against the limit."""
        self._values += count
        if self._values > self._max_values:
            check_limit(self._values, self._max_values, "values in the header", self.file.name)

    def count_tensor(self, signature: re.Pattern[bytes]) -> None:
        """Count one against the limit. `signature` occurs once in each."""
        self._tensors += 1
        if self._tensors == SAMPLE_TENSORS:
            stream = self.file.stream()
            stream.seek(self.position)
            count_ahead(stream, self.file.size, signature, self.file.name)
        elif self._tensors > MAX_TENSORS:
            check_limit(self._tensors, MAX_TENSORS, "tensors", self.file.name)

    def expect(self, count: int) -> range:
        """The positions in a list of `count` values, unless it can be refused before any is read."""
        self.admit(count)
        if not 0 <= count <= self.file.size - self.position:
            self.file.require(self.position, count, "its header")
        return range(count)

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self.file.name} is damaged: near byte {self.position:,}, {cause}.")

    def _load(self, size: int) -> None:
        self._long_bytes += size
        check_limit(self._long_bytes, MAX_HEADER_BYTES, "bytes of header", self.file.name)
        near = self.position - self._stop < _FIRST_WINDOW
        ahead = min(2 * len(self._window), _LAST_WINDOW) if near else 0
        ahead = min(max(ahead, _FIRST_WINDOW), self.file.size - self.position)
        self._window = bytes(self.file.read(self.position, max(size, ahead)))
        self._start, self._stop = self.position, self.position + len(self._window)


def count_ahead(stream: BinaryIO, size: int, signature: re.Pattern[bytes], where: str) -> None:
    """Refuse too many tensors in a file that states no total, without parsing them all.

    `stream` is past the first SAMPLE_TENSORS. If those are so small that the rest may pass the limit, the rest are
    counted by their `signature`.
    """
    start, count = stream.tell(), SAMPLE_TENSORS
    if count * min(size, _MAX_BYTES_COUNTED_AHEAD) > MAX_TENSORS * start:
        while stream.tell() < _MAX_BYTES_COUNTED_AHEAD and (window := stream.read(_LAST_WINDOW)):
            count += len(signature.findall(window))
            check_limit(count, MAX_TENSORS, "tensors", where)
        stream.seek(start)
