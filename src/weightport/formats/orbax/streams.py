"""Reading anywhere in a compressed stream, in bounded memory."""

import threading
from collections.abc import Callable
from tempfile import SpooledTemporaryFile

from weightport.core.scratch import scratch
from weightport.storage.files import explained

_PIECE_BYTES = 1 << 20

Fill = Callable[[memoryview], object]
"""Fills a buffer with a stream's next bytes, or raises."""


class Rewindable:
    """The `size` bytes of the stream that `start()` begins, at any offset and from any thread.

    Reads that come in order go straight from the stream to their buffer. From the first that does not, bytes are kept
    in a temporary file, until as many as the stream has were read. So no order of reading is quadratic.
    """

    def __init__(self, start: Callable[[], Fill], size: int, name: str) -> None:
        self._start, self._size, self._name = start, size, name
        self._lock = threading.Lock()
        self._kept: SpooledTemporaryFile[bytes] | None = None
        self.reset()

    def reset(self) -> None:
        if self._kept is not None:
            self._kept.close()
        self._kept = None
        self._fill: Fill | None = None
        self._position = self._kept_from = self._served = 0

    __del__ = reset

    def read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock, explained("decompress", self._name):
            try:
                self._read(offset, buffer)
            except BaseException:
                self.reset()
                raise
            self._served += len(buffer)
            if self._served >= self._size == self._position:
                self.reset()

    def _read(self, offset: int, buffer: memoryview) -> None:
        if offset < self._kept_from:
            self.reset()
            self._kept = SpooledTemporaryFile(_PIECE_BYTES)  # noqa: SIM115
        fill = self._fill = self._fill or self._start()
        if self._kept is None and offset == self._position:
            fill(buffer)
            self._position = self._kept_from = offset + len(buffer)
            return
        kept = self._kept = self._kept or SpooledTemporaryFile(_PIECE_BYTES)  # noqa: SIM115
        kept.seek(self._position - self._kept_from)
        while self._position < offset + len(buffer):
            with scratch((min(_PIECE_BYTES, self._size - self._position),)) as piece:
                fill(piece.data)
                self._position += kept.write(piece.data)
        kept.seek(offset - self._kept_from)
        kept.readinto(buffer)
