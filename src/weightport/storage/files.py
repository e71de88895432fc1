"""Open files: bytes at offsets, safe to use from many threads."""

import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

from weightport.core.errors import FormatError, NotFoundError, StorageError, WeightportError
from weightport.storage import system

_GAP_BYTES = 4096


@contextlib.contextmanager
def explained(action: str, name: object) -> Iterator[None]:
    """Turn the operating system's errors into ours, which name the file."""
    try:
        yield
    except WeightportError:
        raise
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else StorageError
        raise kind(f"Cannot {action} {name}: {error.strerror or error}.") from error


class File:
    """Bytes to read. `name` is for messages, and holds no credential."""

    name: str
    size: int
    version: str | None = None
    """Changes when the content does, where the store can tell."""
    is_remote = False
    """Whether a read mostly waits for the network, so that many should be in flight."""

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill a buffer of bytes completely, or raise."""
        raise NotImplementedError

    def read_scattered(self, offset: int, buffers: Sequence[memoryview]) -> None:
        """Fill several buffers from one stretch of the file."""
        whole = memoryview(self.read(offset, sum(map(len, buffers))))
        for buffer in buffers:
            buffer[:], whole = whole[: len(buffer)], whole[len(buffer) :]

    def read_each(self, targets: list[tuple[int, memoryview]]) -> None:
        """Fill buffers from their offsets, with one call for each run of neighbours."""
        gap = memoryview(bytearray(_GAP_BYTES))  # Takes the archive headers and padding between tensors.
        start = end = min(offset for offset, _ in targets)
        buffers: list[memoryview] = []
        for offset, buffer in sorted(targets, key=itemgetter(0)):
            if 0 < offset - end <= _GAP_BYTES:
                buffers.append(gap[: offset - end])
            elif offset != end:
                self.read_scattered(start, buffers)
                start, buffers = offset, []
            buffers.append(buffer)
            end = offset + len(buffer)
        self.read_scattered(start, buffers)

    def read(self, offset: int, size: int) -> bytearray:
        self.require(offset, size, "its header")
        data = bytearray(size)
        if size:
            self.read_into(offset, memoryview(data))
        return data

    def require(self, offset: int, size: int, what: str) -> None:
        """Refuse a range that the file does not have."""
        if offset < 0 or size < 0:
            raise FormatError(f"{self.name} is damaged: {what} has a negative offset or size.")
        if offset + size > self.size:
            raise FormatError(
                f"{self.name} is truncated: {what} needs {offset + size:,} bytes, but the file has {self.size:,}. "
                "Download or copy it again."
            )

    def stream(self) -> BinaryIO:
        """A seekable file object with a position of its own, for libraries that want one."""
        return io.BufferedReader(_Stream(self), 1 << 16)

    def check_unchanged(self) -> None:
        """Raise if the bytes are no longer those that were opened."""

    def close(self) -> None:
        """Release the file; reading it afterwards is an error."""


class LocalFile(File):
    """It holds its descriptor, so it goes on reading the same bytes after its path is replaced."""

    _fd = -1

    def __init__(self, path: Path, name: str | None = None, version: str | None = None) -> None:
        self.path = path.absolute()
        self.name = name or str(path)
        with explained("open", self.name):
            if not stat.S_ISREG(path.stat().st_mode):
                raise FormatError(f"{self.name} is not a regular file. Save the checkpoint to a file first.")
            self._fd = system.open_for_reading(path)
            status = os.fstat(self._fd)
            self.size, self.changed = status.st_size, status.st_ctime_ns
            self.version = version or self._version()

    def _version(self) -> str:
        status = os.fstat(self._fd)
        return f"{status.st_size} {status.st_mtime_ns}"

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalFile, (self.path, self.name, self.version)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        while buffer:
            count = self._read((buffer,), offset)
            offset, buffer = offset + count, buffer[count:]

    def read_scattered(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for first in range(0, len(buffers), system.MAX_BUFFERS):
            group = buffers[first : first + system.MAX_BUFFERS]
            size = sum(map(len, group))
            if size and self._read(group, offset) < size:
                super().read_scattered(offset, group)
            offset += size

    def _read(self, buffers: Sequence[memoryview], offset: int) -> int:
        try:
            count = system.read_at(self._fd, buffers, offset)
        except (OSError, ValueError) as error:
            cause = "its checkpoint was closed" if self._fd < 0 else error
            raise StorageError(f"Cannot read {self.name}: {cause}.") from error
        if not count:
            raise FormatError(f"{self.name} was truncated while it was being read. Open it again once it is complete.")
        return count

    def check_unchanged(self) -> None:
        if self._fd >= 0 and self._version() != self.version:
            raise StorageError(f"{self.name} changed after it was opened. Open it again once it is complete.")

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:  # At exit `os` may be gone already.
        if self._fd >= 0:
            close(self._fd)


class MemoryFile(File):
    """Bytes that a reader had to decode before it could find the tensors in them."""

    def __init__(self, data: bytes | bytearray, name: str) -> None:
        self._data = memoryview(data)
        self.name = name
        self.size = len(data)

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryFile, (bytes(self._data), self.name)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer), "a tensor")
        buffer[:] = self._data[offset : offset + len(buffer)]


class Window(File):
    """A stretch of a file that is a file in its own right, such as a member of an archive."""

    def __init__(self, file: File, offset: int, size: int, name: str) -> None:
        file.require(offset, size, name)
        self._file, self._offset = file, offset
        self.name, self.size, self.version, self.is_remote = name, size, file.version, file.is_remote

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.require(offset, len(buffer), "a tensor")
        self._file.read_into(self._offset + offset, buffer)

    def check_unchanged(self) -> None:
        self._file.check_unchanged()


class _Stream(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self._file.size - self._position)]
        if view:
            self._file.read_into(self._position, view)
        self._position += len(view)
        return len(view)
