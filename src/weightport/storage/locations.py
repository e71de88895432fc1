"""Places that may hold a file or a folder, wherever they are."""

import json
import os
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, check_limit
from weightport.storage.files import File, LocalFile, explained


class Location:
    """A path on some store. `str()` of it is for messages, and holds no credential."""

    @property
    def name(self) -> str:
        """The last segment."""
        raise NotImplementedError

    @property
    def parent(self) -> "Location":
        raise NotImplementedError

    def is_file(self) -> bool:
        raise NotImplementedError

    def is_folder(self) -> bool:
        raise NotImplementedError

    def names(self) -> list[str]:
        """What the folder holds."""
        raise NotImplementedError

    def open(self) -> File:
        raise NotImplementedError

    def local_path(self) -> Path:
        """The file or folder on this machine, fetched if need be, for libraries that take only a path."""
        raise NotImplementedError

    def _join(self, relative: str) -> "Location":
        raise NotImplementedError

    def __truediv__(self, relative: str) -> "Location":
        """A place inside this folder. Safe for a path that a file names: one that leaves the folder is refused."""
        windows = PureWindowsPath(relative)
        if windows.anchor or ".." in windows.parts or "\0" in relative or not windows.parts:
            raise FormatError(f"{self}: the path {relative!r} leads out of the folder, so it is not followed.")
        return self._join(str(PurePosixPath(relative)))

    def read_json(self) -> Any:
        file = self.open()
        try:
            check_limit(file.size, MAX_HEADER_BYTES, "bytes of JSON", file.name)
            return json.loads(file.read(0, file.size))
        except FormatError:
            raise
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{self} is not valid JSON: {error}.") from error
        finally:
            file.close()


@dataclass(frozen=True)
class LocalLocation(Location):
    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def parent(self) -> "LocalLocation":
        return LocalLocation(self.path.parent)

    def is_file(self) -> bool:
        return os.path.exists(self.path) and not self.is_folder()

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        with explained("list", self):
            return sorted(os.listdir(self.path))

    def open(self) -> File:
        return LocalFile(self.path)

    def local_path(self) -> Path:
        return self.path

    def _join(self, relative: str) -> "LocalLocation":
        return LocalLocation(self.path / relative)

    def __str__(self) -> str:
        return str(self.path)


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user typed it."""
    return Path(os.path.expanduser(path))
