"""A cache on local disk for short reads of a remote file, so that each costs no request of its own."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import cached_property
from io import BufferedRandom

from weightport.storage.files import explained

Fetch = Callable[[int, int], bytes]

_PAGE_BYTES = 1 << 16
# The rest count pages.
_NEAR = 16
_MOST_AHEAD = 128
_MOST_KEPT = 1 << 16


class PageCache:
    """Fetches further ahead as long as the misses keep moving forward."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._slots: dict[int, int] = {}
        self._next, self._ahead = -_NEAR - 1, 1

    @cached_property
    def _file(self) -> BufferedRandom:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def read_into(self, offset: int, buffer: memoryview, fetch: Fetch) -> None:
        last = (offset + len(buffer) - 1) // _PAGE_BYTES
        with self._lock, explained("use", "the temporary folder"):
            while buffer:
                page, within = divmod(offset, _PAGE_BYTES)
                if page not in self._slots:
                    self._load(page, last, fetch)
                self._file.seek(self._slots[page] * _PAGE_BYTES + within)
                count = self._file.readinto(buffer[: _PAGE_BYTES - within])
                offset, buffer = offset + count, buffer[count:]

    def _load(self, first: int, last: int, fetch: Fetch) -> None:
        self._ahead = min(2 * self._ahead, _MOST_AHEAD) if 0 <= first - self._next <= _NEAR else 1
        most = min(max(last + 1, first + self._ahead), -(-self._size // _PAGE_BYTES))
        self._next = next((page for page in range(first, most) if page in self._slots), most)
        data = fetch(first * _PAGE_BYTES, min(self._next * _PAGE_BYTES, self._size))
        if len(self._slots) > _MOST_KEPT:
            self._slots.clear()
        self._file.seek(len(self._slots) * _PAGE_BYTES)
        self._file.write(data)
        for page in range(first, self._next):
            self._slots[page] = len(self._slots)
