"""Reading at any offset of a deflated member, in bounded memory."""

import threading
from collections.abc import Callable
from typing import Any

from zlib_ng import zlib_ng

from weightport.core.errors import FormatError
from weightport.formats.zip.directory import Member
from weightport.storage.files import File

_PIECE_BYTES = 1 << 18
_RECENT_PIECES = 8  # Twice a checksum chunk, which is read again after a part of it.
_MAX_MARKS = 256  # Each holds a decompressor's 40 kB.


class Inflater:
    """A position in a deflated member, which only moves forward."""

    def __init__(self, file: File, member: Member, consumed: int = 0, state: Any = None) -> None:
        self._file, self._member, self._consumed = file, member, consumed
        self._state: Any = state or zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)

    def copy(self) -> "Inflater":
        return Inflater(self._file, self._member, self._consumed, self._state.copy())

    def take(self, count: int) -> bytes:
        """The next `count` bytes; no more than those is ever inflated."""
        parts = []
        while count:
            length = min(self._member.stored_size - self._consumed, 1024 + count)
            stored = self._file.read(self._member.start + self._consumed, length)
            try:
                parts.append(self._state.decompress(stored, count))
            except zlib_ng.error as error:  # type: ignore[misc]
                raise self._damaged() from error
            if not parts[-1] and (self._state.eof or not stored):
                raise self._damaged()
            self._consumed += length - len(self._state.unconsumed_tail)
            count -= len(parts[-1])
        return b"".join(parts)

    def _damaged(self) -> FormatError:
        return FormatError(
            f"{self._file.name} is damaged: its member {self._member.name!r} cannot be inflated. Get a fresh copy."
        )


class Pieces:
    """A member as numbered pieces. Inflaters are left as marks on the way, so that going back is not starting over."""

    def __init__(self, file: File, member: Member) -> None:
        self.lock = threading.Lock()
        self._size = member.size
        self._spacing = max(4, -(-member.size // (_PIECE_BYTES * _MAX_MARKS)))
        self._marks = [Inflater(file, member)]
        self._paused: dict[int, Inflater] = {}
        self._recent: dict[int, bytes] = {}

    def get(self, index: int) -> bytes:
        if index not in self._recent:
            self._inflate_up_to(index)
        return self._recent[index]

    def _inflate_up_to(self, index: int) -> None:
        mark = min(index // self._spacing, len(self._marks) - 1)
        first = max((at for at in self._paused if mark * self._spacing <= at <= index), default=mark * self._spacing)
        inflater = self._paused.pop(first, None) or self._marks[mark].copy()
        for at in range(first, index + 1):
            if at == len(self._marks) * self._spacing:
                self._marks.append(inflater.copy())
            _remember(self._recent, at, inflater.take(min(_PIECE_BYTES, self._size - at * _PIECE_BYTES)))
        _remember(self._paused, index + 1, inflater)


def _remember(recent: dict[int, Any], index: int, value: Any) -> None:
    recent[index] = value
    if len(recent) > _RECENT_PIECES:
        del recent[next(iter(recent))]


class Inflated(File):
    """A deflated member as a file. `pieces` keeps the state of only the few members that were read last."""

    def __init__(self, file: File, member: Member, pieces: Callable[[Member], Pieces]) -> None:
        self._file, self._member, self._pieces = file, member, pieces
        self.name = file.name
        self.size = member.size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer), self._member.name)
        if self.size <= _PIECE_BYTES:
            buffer[:] = Inflater(self._file, self._member).take(offset + len(buffer))[offset:]
            return
        pieces = self._pieces(self._member)
        with pieces.lock:
            while buffer:
                index, skipped = divmod(offset, _PIECE_BYTES)
                part = memoryview(pieces.get(index))[skipped : skipped + len(buffer)]
                buffer[: len(part)] = part
                offset, buffer = offset + len(part), buffer[len(part) :]

    def check_unchanged(self) -> None:
        self._file.check_unchanged()
