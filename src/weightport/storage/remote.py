"""Files and folders on web servers and object stores, read by ranges."""

import posixpath
import re
import shutil
import tempfile
import weakref
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from weightport.core.errors import NotFoundError, StorageError
from weightport.storage import stores
from weightport.storage.files import File, LocalFile
from weightport.storage.locations import Location
from weightport.storage.pages import PageCache

_DIRECT_BYTES = 1 << 18
_REQUEST_BYTES = 8 << 20
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "LastModified", "Last-Modified", "mtime", "created")
# Stores on which an upload appears only once it is complete.
_WHOLE_UPLOADS = {"s3", "gs", "abfs", "az", "oss", "oci", "memory"}
# A web server need not list its folders.
_USUAL_NAMES = (
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "model.safetensors",
    "pytorch_model.bin",
)


@dataclass(frozen=True, repr=False)
class RemoteLocation(Location):
    system: Any
    path: str
    label: str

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
        try:
            paths = stores.attempt("list", self.label, lambda: self.system.ls(self.path, detail=False))
        except NotFoundError:
            return []
        return sorted({replace(self, path=path).name for path in paths if path.rstrip("/") != self.path.rstrip("/")})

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
        draft = self.parent.child(f".{self.name}.upload").path
        stores.attempt("write", self.label, lambda: self.system.makedirs(self.parent.path, exist_ok=True))
        stores.attempt("write", self.label, lambda: self.system.put_file(str(source), draft))
        stores.attempt("write", self.label, lambda: self.system.mv(draft, self.path))

    def delete(self) -> None:
        if self.is_file():
            stores.attempt("delete", self.label, lambda: self.system.rm_file(self.path))


class WebLocation(RemoteLocation):
    """An http(s) URL. Its query, which may be a signature, goes along to the files beside it."""

    @property
    def _parts(self) -> tuple[str, str]:
        match = re.fullmatch(r"([^?#]*)(.*)", self.path, re.DOTALL)
        return (match[1], match[2]) if match else (self.path, "")

    @property
    def name(self) -> str:
        return unquote(posixpath.basename(self._parts[0].rstrip("/")))

    @property
    def parent(self) -> "RemoteLocation":
        url, query = self._parts
        folder = re.sub(r"(://[^/]*(?:/.*)?)/[^/]+/*$", r"\1/", url)
        return replace(self, path=folder + query, label=stores.without_secrets(folder))

    def child(self, relative: str) -> "RemoteLocation":
        url, query = self._parts
        return replace(
            self, path=posixpath.join(url, quote(relative)) + query, label=posixpath.join(self.label, relative)
        )

    def is_file(self) -> bool:
        return not self._parts[0].endswith("/") and bool(info := self.info()) and not _names_folder(info)

    def is_folder(self) -> bool:
        return self._parts[0].endswith("/") or _names_folder(self.info())

    def names(self) -> list[str]:
        return super().names() or [name for name in _USUAL_NAMES if (self / name).is_file()]

    def _open(self, info: dict[str, Any]) -> File:
        size = info["size"]
        if size and stores.attempt("read", self.label, lambda: self._serves_ranges(size)):
            return RemoteFile(self, info)
        return _Downloaded(self)

    def _serves_ranges(self, size: int) -> bool:
        try:
            return len(self.fetch(1, 2, size)) == 1
        except ValueError:
            return False

    def fetch(self, start: int, stop: int, size: int) -> bytes:
        # Not cat_file, which takes the whole body of a server that ignores the range for that range.
        with self.system.open(self.path, size=size, cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start)

    def upload(self, source: Path) -> None:
        headers = {**self.system.kwargs.get("headers", {}), "Content-Length": str(source.stat().st_size)}
        stores.attempt(
            "write", self.label, lambda: self.system.put_file(str(source), self.path, method="put", headers=headers)
        )


def _names_folder(info: dict[str, Any]) -> bool:
    """Whether the server redirected to a path that ends with a slash."""
    return stores.without_secrets(info.get("url", "")).endswith("/")


class _Downloaded(LocalFile):
    """The whole of a file whose server gives no ranges."""

    def __init__(self, location: RemoteLocation) -> None:
        self._owner = location  # The copy goes when that does.
        super().__init__(location.local_path(), location.label)


class RemoteFile(File):
    """Long reads go to the store. Short ones, such as the rows of a transposed block, go through a cache."""

    def __init__(self, location: RemoteLocation, info: dict[str, Any]) -> None:
        self._location = location
        self.name, self.size = location.label, info["size"]
        self.version = _version(info)
        self._pages: PageCache | None = PageCache(self.size)
        self._info = info

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self._location, {key: self._info.get(key) for key in _VERSION_KEYS})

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
