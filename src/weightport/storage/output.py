"""A new local file that threads fill at final offsets."""

import os
import threading
from collections.abc import Iterable
from contextlib import closing
from operator import itemgetter
from pathlib import Path
from typing import Self

from weightport.core.threads import try_to_start
from weightport.storage import system
from weightport.storage.files import LocalFile

_LARGE_BYTES = 1 << 26
_SYNC_PAUSE_SECONDS = 0.03
_NEAR_BYTES = 8192  # Rewriting this many bytes costs about as much as another call.
_STRETCH_BYTES = 1 << 20


class Output:
    """A file of known size, durable once the `with` block ends without an error."""

    def __init__(self, path: Path, size: int) -> None:
        self.path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | system.O_BINARY, 0o666)
        self._turn = threading.Lock()
        self._ended = threading.Event()
        self._syncer = threading.Thread(target=self._keep_syncing, daemon=True)
        self._sync_failure: OSError | None = None
        try:
            os.ftruncate(self._fd, size)
        except BaseException:
            os.close(self._fd)
            raise
        if size > _LARGE_BYTES:
            try_to_start(self._syncer)

    def _keep_syncing(self) -> None:
        """Empty the drive's own cache while we still compute, and not only at the end."""
        try:
            while not self._ended.wait(_SYNC_PAUSE_SECONDS):
                os.fsync(self._fd)
        except OSError as error:
            self._sync_failure = error  # The system reports a lost write only once.

    def write(self, offset: int, data: memoryview) -> None:
        # The system admits one writer to a file at a time. A thread that waits there spins; one that waits here sleeps.
        with self._turn:
            while (count := system.write_at(self._fd, data, offset)) < len(data):
                offset, data = offset + count, data[count:]

    def patch(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        """Write pieces among the bytes already written. Those close together are merged with what lies between."""
        with closing(self.reader()) as written:
            for group in _neighbours(sorted(pieces, key=itemgetter(0))):
                start, (last, data) = group[0][0], group[-1]
                stretch: bytes | bytearray = data
                if len(group) > 1:
                    stretch = written.read(start, last + len(data) - start)
                    for offset, data in group:
                        stretch[offset - start : offset - start + len(data)] = data
                self.write(start, memoryview(stretch))

    def flush(self, offset: int, size: int) -> None:
        """Say that a range is final, so that the disk can start on it."""
        system.start_writeback(self._fd, offset, size)

    def reader(self) -> LocalFile:
        return LocalFile(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._ended.set()
        try:
            if self._syncer.is_alive():
                self._syncer.join()
            if failure is None:
                if self._sync_failure is not None:
                    raise self._sync_failure
                system.sync_file(self._fd)
        finally:
            # After a second Ctrl-C, threads may still write, and the descriptor's number may soon be another file's.
            with self._turn:
                fd, self._fd = self._fd, -1
            os.close(fd)


def _neighbours(pieces: Iterable[tuple[int, bytes]]) -> list[list[tuple[int, bytes]]]:
    groups: list[list[tuple[int, bytes]]] = []
    first = previous = 0
    for piece in pieces:
        offset = piece[0]
        if not groups or offset - previous > _NEAR_BYTES or offset - first > _STRETCH_BYTES:
            groups.append([])
            first = offset
        groups[-1].append(piece)
        previous = offset
    return groups


def write_small_file(path: Path, data: bytes) -> None:
    """Create a durable file in a draft."""
    with Output(path, len(data)) as output:
        output.write(0, memoryview(data))
