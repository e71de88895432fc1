"""Files on the Hugging Face hub, each fetched into its cache only when it is opened."""

import contextlib
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from weightport.core.errors import NotFoundError, StorageError, WeightportError
from weightport.storage.files import File, LocalFile
from weightport.storage.locations import Location
from weightport.storage.remote import RemoteLocation
from weightport.storage.stores import status_of

SCHEME = "hf://"


@dataclass
class Repository:
    id: str
    revision: str | None = None
    cache_dir: str | Path | None = None
    token: str | bool | None = field(default=None, repr=False)
    offline: bool = False
    force_download: bool = False
    stream: bool = False

    @cached_property
    def files(self) -> set[str]:
        """Every path in the repository or, where the hub cannot be reached, in its cached copy."""
        from huggingface_hub import constants, list_repo_files

        with self._explained():
            if self.offline or constants.HF_HUB_OFFLINE:
                return self._cached_files()
            try:
                return set(list_repo_files(self.id, revision=self.revision, token=self.token))
            except Exception as error:
                status = status_of(error)
                if status is None or status >= 500 or status == 429:
                    with contextlib.suppress(NotFoundError):
                        return self._cached_files()
                raise

    def _cached_files(self) -> set[str]:
        import huggingface_hub as hub

        try:
            root = Path(
                hub.snapshot_download(
                    self.id, revision=self.revision, cache_dir=self.cache_dir, local_files_only=True, allow_patterns=[]
                )
            )
        except FileNotFoundError as error:
            raise NotFoundError(f"{SCHEME}{self.id} is not in the cache, and offline mode is on.") from error
        self.offline = True
        return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}

    def open(self, path: str, name: str) -> File:
        import huggingface_hub as hub

        if not self.stream or self.offline:
            return LocalFile(self.download(path), name)
        if not re.fullmatch("[0-9a-f]{40}", self.revision or ""):
            with self._explained():
                self.revision = hub.model_info(self.id, revision=self.revision, token=self.token).sha
        return _Streamed(hub.HfFileSystem(token=self.token), f"{self.id}@{self.revision}/{path}", name).open()

    def download(self, path: str) -> Path:
        import huggingface_hub as hub

        with self._explained():
            local = Path(
                hub.hf_hub_download(
                    self.id,
                    path,
                    revision=self.revision,
                    cache_dir=self.cache_dir,
                    token=self.token,
                    local_files_only=self.offline,
                    force_download=self.force_download and not self.offline,
                )
            )
        # The snapshot's folder is named after its commit. Stay on it, so that a push cannot mix two versions' shards.
        self.revision = local.parents[path.count("/")].name
        return local

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except WeightportError:
            raise
        except Exception as error:  # The hub's client raises from several unrelated families.
            name = f"{SCHEME}{self.id}" + (f" at revision {self.revision}" if self.revision else "")
            status = status_of(error)
            if status in (401, 403, 404):
                raise NotFoundError(
                    f"{name} does not exist, or is private or gated (HTTP {status}). "
                    "Check the name, or accept its terms and log in with `hf auth login`."
                ) from None
            # The client's own text can quote a signed URL or a header.
            cause = f"HTTP {status}" if status else getattr(error, "strerror", None) or type(error).__name__
            raise StorageError(f"Cannot fetch {name}: {cause}. Check the name and the connection.") from None


class _Streamed(RemoteLocation):
    def fetch(self, start: int, stop: int, size: int) -> bytes:
        return self.system.cat_file(self.path, start=start, end=stop, cache_type="none")


@dataclass(frozen=True)
class HubLocation(Location):
    repository: Repository
    path: str

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "HubLocation":
        return HubLocation(self.repository, posixpath.dirname(self.path))

    def is_file(self) -> bool:
        return self.path in self.repository.files

    def is_folder(self) -> bool:
        return bool(self._below())

    def names(self) -> list[str]:
        return sorted({path.partition("/")[0] for path in self._below()})

    def _below(self) -> list[str]:
        prefix = posixpath.join(self.path, "")
        return [path.removeprefix(prefix) for path in self.repository.files if path.startswith(prefix)]

    def open(self) -> File:
        return self.repository.open(self.path, str(self))

    def local_path(self) -> Path:
        below = self._below()
        if not below:
            return self.repository.download(self.path)
        fetched = [self.repository.download(posixpath.join(self.path, path)) for path in below]
        return fetched[0].parents[below[0].count("/")]

    def child(self, relative: str) -> "HubLocation":
        return HubLocation(self.repository, posixpath.join(self.path, relative))

    def __str__(self) -> str:
        return f"{SCHEME}{self.repository.id}/{self.path}".removesuffix("/")
