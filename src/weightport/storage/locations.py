"""Places that may hold a file or a folder, wherever they are."""

import json
import os
from dataclasses import dataclass
from itertools import accumulate, islice
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from weightport.core.arguments import require_type
from weightport.core.errors import FormatError, NotFoundError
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

    def child(self, relative: str) -> "Location":
        """A place under this folder, for a name that we chose or that the folder lists."""
        raise NotImplementedError

    def __truediv__(self, relative: str) -> "Location":
        """A place inside this folder. Safe for a path that a file names: one that leaves the folder is refused."""
        windows = PureWindowsPath(relative)
        is_plain = windows.parts and not windows.anchor and ".." not in windows.parts and "\0" not in relative
        if not is_plain or self._links_out(relative):
            raise FormatError(
                f"{self}: the path {relative!r} leads out of the folder, so it is not followed. "
                "Put the file itself, not a link, in the folder."
            )
        return self.child(str(PurePosixPath(relative)))

    def _links_out(self, relative: str) -> bool:
        return False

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

    def child(self, relative: str) -> "LocalLocation":
        return LocalLocation(self.path / relative)

    def _links_out(self, relative: str) -> bool:
        steps = accumulate(PurePosixPath(relative).parts, os.path.join, initial=str(self.path))
        if not any(map(os.path.islink, islice(steps, 1, None))):
            return False
        folder, target = Path(os.path.realpath(self.path)), Path(os.path.realpath(self.path / relative))
        # A snapshot in the hub's cache is all links: to its repository's blobs, or to those of the whole cache.
        repositories = [above.parent for above in folder.parents if above.name == "snapshots"]
        blobs = [root / "blobs" for repository in repositories for root in (repository, repository.parent)]
        return not any(map(target.is_relative_to, [folder, *blobs]))

    def __str__(self) -> str:
        return str(self.path)


def local_path(path: str | os.PathLike[str]) -> Path:
    """A path as a user typed it."""
    require_type(path, str | os.PathLike, "A path", "text or a Path")
    if "\0" in str(path):
        raise NotFoundError(f"The path {str(path)!r} holds a null character, which no file's name can.")
    return Path(os.path.expanduser(path))
