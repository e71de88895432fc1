"""Where the values of a zarr array are: files in a folder, or entries of an OCDBT store."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from weightport.formats.common import named_file
from weightport.storage.files import File, MemoryFile, Window
from weightport.storage.locations import Location

_OPEN_AT_ONCE = 64  # A store may have more files than a process may open.


class Place(NamedTuple):
    """A file in the store's folder or, with a size, a stretch of one."""

    path: str
    offset: int = 0
    size: int | None = None


Value = bytes | Place


class Store:
    """The folder's files by key or, once `index` is set, the values that it lists."""

    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.index: dict[str, Value] | None = None
        self._open_file = lru_cache(_OPEN_AT_ONCE)(self._open_listed)

    def __contains__(self, key: str) -> bool:
        return (self.folder / key).is_file() if self.index is None else key in self.index

    def __reduce__(self) -> tuple[Any, ...]:
        # A chunk that goes to another process knows its own value, so the index stays behind.
        return Store, (self.folder,)

    def opener(self, key: str) -> Callable[[], File]:
        return partial(self.open_value, Place(key) if self.index is None else self.index[key], key)

    def open_value(self, value: Value, label: str) -> File:
        if isinstance(value, bytes):
            return MemoryFile(value, f"{self.folder} ({label})")
        path, offset, size = value
        file = self._open_file(path)
        return file if size is None else Window(file, offset, size, f"{self.folder} ({label})")

    def close(self) -> None:
        self._open_file.cache_clear()

    def _open_listed(self, path: str) -> File:
        return named_file(self.folder, path, "The Orbax checkpoint").open()
