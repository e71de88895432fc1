"""Files and folders on the stores that fsspec knows, read by ranges."""

import contextlib
import os
import posixpath
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from weightport.core.errors import NotFoundError, StorageError, WeightportError
from weightport.storage import stores
from weightport.storage.files import File
from weightport.storage.locations import Location
from weightport.storage.pages import PageCache

_DIRECT_BYTES = 1 << 18
_REQUEST_BYTES = 8 << 20
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")
# Stores on which an upload appears only once it is complete.
_WHOLE_UPLOADS = {"s3", "gs", "abfs", "az", "oss", "oci", "memory"}


@dataclass(frozen=True, repr=False)
class RemoteLocation(Location):
    system: Any
    path: str
    label: str
    """The address without its credentials."""

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> "RemoteLocation":
        return cls(*stores.connect(url, options), stores.without_secrets(url))

    def __str__(self) -> str:
        return self.label

    @property
    def name(self) -> str:
        return posixpath.basename(self.path.rstrip("/"))

    @property
    def parent(self) -> "RemoteLocation":
        return replace(
            self, path=posixpath.dirname(self.path.rstrip("/")), label=self.label.rstrip("/").rpartition("/")[0]
        )

    def child(self, relative: str) -> "RemoteLocation":
        return replace(self, path=posixpath.join(self.path, relative), label=posixpath.join(self.label, relative))

    def info(self) -> dict[str, Any]:
        """What the store says of this path now; nothing if it is not there."""
        try:
            return stores.attempt("open", self.label, lambda: self.system.info(self.path))
        except NotFoundError:
            return {}

    def is_file(self) -> bool:
        return self.info().get("type") == "file"

    def is_folder(self) -> bool:
        return self.info().get("type") == "directory"

    def names(self) -> list[str]:
        paths = {path.rstrip("/") for path in self._listing()} - {self.path.rstrip("/")}
        return sorted(map(posixpath.basename, paths))

    def _listing(self) -> list[str]:
        try:
            return stores.attempt("list", self.label, lambda: self.system.ls(self.path, detail=False))
        except NotFoundError:
            return []

    def open(self) -> File:
        if not (info := self.info()):
            raise NotFoundError(f"{self} does not exist.")
        return self._open(info)

    def _open(self, info: dict[str, Any]) -> File:
        return RemoteFile(self, info)

    def fetch(self, start: int, stop: int, size: int) -> bytes:
        """A range of this file, which has `size` bytes."""
        return self.system.cat_file(self.path, start=start, end=stop)

    def local_path(self) -> Path:
        return self._download

    @cached_property
    def _download(self) -> Path:
        """A temporary copy, which lasts as long as this object."""
        folder = tempfile.mkdtemp(prefix="weightport-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._copy_to(target := Path(folder, "download"))
        return target

    def _copy_to(self, target: Path) -> None:
        if self.is_folder():
            target.mkdir()
            for name in self.names():
                self.child(name)._copy_to(target / Path(name).name)
        else:
            stores.attempt("download", self.label, lambda: self.system.get_file(self.path, str(target)))

    def upload(self, source: Path) -> None:
        """Put a local file here, whole or not at all."""
        protocols = self.system.protocol
        if _WHOLE_UPLOADS.intersection([protocols] if isinstance(protocols, str) else protocols):
            stores.attempt("write", self.label, lambda: self.system.put_file(str(source), self.path))
            return
        draft = self.parent.child(f".upload-{os.urandom(8).hex()}")
        try:
            stores.attempt("write", self.label, lambda: self.system.makedirs(self.parent.path, exist_ok=True))
            stores.attempt("write", self.label, lambda: self.system.put_file(str(source), draft.path))
            stores.attempt("write", self.label, lambda: self.system.mv(draft.path, self.path))
        except BaseException:
            with contextlib.suppress(WeightportError):
                draft.delete()
            raise

    def delete(self) -> None:
        if self.is_file():
            stores.attempt("delete", self.label, lambda: self.system.rm_file(self.path))


class RemoteFile(File):
    """Long reads go to the store. Short ones, such as the rows of a transposed block, go through a cache."""

    is_remote = True

    def __init__(self, location: RemoteLocation, info: dict[str, Any]) -> None:
        self._location = location
        self.name, self.size = location.label, info["size"]
        self.version = _version(info)
        self._pages: PageCache | None = PageCache(self.size)
        self._info = {key: info.get(key) for key in _VERSION_KEYS}

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self._location, self._info)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._pages is None:
            raise StorageError(f"Cannot read {self.name}: its checkpoint was closed.")
        self.require(offset, len(buffer), "a tensor")
        if len(buffer) < _DIRECT_BYTES:
            self._pages.read_into(offset, buffer, self._fetch)
            return
        for start in range(0, len(buffer), _REQUEST_BYTES):
            part = buffer[start : start + _REQUEST_BYTES]
            part[:] = self._fetch(offset + start, offset + start + len(part))

    def _fetch(self, start: int, stop: int) -> bytes:
        def whole_range() -> bytes:
            data = self._location.fetch(start, stop, self.size)
            if len(data) != stop - start:
                self.check_unchanged()
                raise EOFError
            return data

        return stores.attempt("read", self.name, whole_range)

    def check_unchanged(self) -> None:
        if _version(self._location.info()) != self.version:
            raise StorageError(f"{self.name} changed after it was opened. Open it again once it is complete.")

    def close(self) -> None:
        self._pages = None


def _version(info: dict[str, Any]) -> str:
    return " ".join(str(info.get(key)) for key in _VERSION_KEYS)
