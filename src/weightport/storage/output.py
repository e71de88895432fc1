"""A new local file that threads fill at final offsets."""

import os
from pathlib import Path
from typing import Self

from weightport.storage import system
from weightport.storage.files import LocalFile


class Output:
    """A file of known size, durable once the `with` block ends without an error."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.O_BINARY, 0o666)
        try:
            system.reserve(self._fd, size)
        except BaseException:
            os.close(self._fd)
            raise

    def write(self, offset: int, data: memoryview) -> None:
        while data:
            count = system.write_at(self._fd, data, offset)
            offset, data = offset + count, data[count:]

    def flush(self, offset: int, size: int) -> None:
        """Say that a range is final, so that the disk can start on it."""
        system.start_writeback(self._fd, offset, size)

    def reader(self) -> LocalFile:
        return LocalFile(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                system.sync_file(self._fd)
        finally:
            os.close(self._fd)


def write_small_file(path: Path, data: bytes) -> None:
    """Create a durable file in a draft."""
    with Output(path, len(data)) as output:
        output.write(0, memoryview(data))
