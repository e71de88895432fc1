"""Publishing on a store, which cannot rename: each file is uploaded whole under a name that nothing uses yet.

Stores have no locks either, and only some have conditional writes. So a later writer takes over the journal, at which
the earlier one stops. An upload of that one may still be under way, so its names are not used, and go only at the end.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from weightport.core.errors import FormatError, NotFoundError, StorageError, WeightportError
from weightport.storage.files import explained
from weightport.storage.publish import DRAFT_SUFFIX, can_resume_after
from weightport.storage.remote import RemoteLocation

InUse = Callable[[], Collection[str]]
"""Lists the files of the output that is visible now."""


class _Journal(msgspec.Struct, frozen=True):
    """Lies beside the target, and lists the files that may be left over."""

    owner: str | None
    """None once the writer has stopped for certain."""
    key: str | None
    new: list[str]
    old: list[str]

    def unused(self, in_use: Collection[str]) -> list[str]:
        """An index comes before its shards, as it must when they are deleted."""
        return [name for name in [*reversed(self.new), *self.old] if name not in in_use]


class Upload:
    """What a `Draft` is to a local folder."""

    def __init__(self, target: RemoteLocation, key: str | None) -> None:
        self._target, self._key = target, key
        self._journal_name = f".{target.name}{DRAFT_SUFFIX}"
        self._journal: _Journal | None = None
        """As this writer found it, or wrote it."""
        self._owner = os.urandom(8).hex()
        self._finished: set[str] = set()
        self._reserved: list[str] = []

    def begin(self, in_use: InUse) -> None:
        """Take stock of what an earlier writer has left."""
        self._journal = journal = self._read_journal()
        if journal is None:
            return
        unused = journal.unused(in_use())
        if self._key is not None and journal.key == self._key:
            self._finished = self._uploaded(journal, unused)
            self._reserved = [name for name in unused if name not in journal.new]
        elif journal.owner is not None:
            self._reserved = unused
        else:
            self._delete([*unused, self._journal_name])
            self._journal = None

    def finished(self) -> set[str]:
        """The names that an interrupted run with the same key completed."""
        return self._finished

    def reserved(self) -> Collection[str]:
        """The names that another writer may still be uploading to."""
        return self._reserved

    def has(self, name: str) -> bool:
        """Whether this run has uploaded a shard. Under the target's own name, the old output may still lie."""
        return name != self._target.name and self._beside(name).is_file()

    def announce(self, names: Sequence[str], obsolete: Sequence[str]) -> None:
        """Say what `publish` will be given, before any of it is received."""
        old = [name for name in (*obsolete, *self._reserved, *self._finished) if name not in names]
        if len(names) > 1 or old or self._journal is not None:
            self._write_journal(_Journal(self._owner, self._key, list(names), old))

    @contextlib.contextmanager
    def receive(self, name: str) -> Iterator[Path]:
        """Where to create the file `name`, which is uploaded once the block ends."""
        staged = f"{self._beside(name)} in the temporary folder (TMPDIR)"
        with explained("stage", staged), tempfile.TemporaryDirectory(prefix="weightport-") as folder:
            yield Path(folder, "part")
            self._require_turn()
            self._beside(name).upload(Path(folder, "part"))

    def publish(self, names: Sequence[str], obsolete: Sequence[str] = ()) -> None:
        """Receiving the last name made the output visible; what is left is to delete the old one."""
        if self._journal is not None:
            self._require_turn()
            self._delete([*self._journal.old, self._journal_name])

    def abandon(self, in_use: InUse, keep_finished: bool) -> None:
        """Delete what this writer's journal lists and the visible output does not use."""
        journal = self._read_journal()
        if journal is None or journal.owner != self._owner:
            return
        unused = journal.unused(in_use())
        kept = self._uploaded(journal, unused) if keep_finished and self._key is not None else set()
        self._delete(name for name in unused if name not in kept)
        if kept:
            self._write_journal(msgspec.structs.replace(journal, owner=None))
        else:
            self._delete([self._journal_name])

    def _require_turn(self) -> None:
        if self._read_journal() != self._journal:
            raise StorageError(f"Another writer has begun to replace {self._target}, so this one stops.")

    def _uploaded(self, journal: _Journal, unused: Collection[str]) -> set[str]:
        return {name for name in set(journal.new).intersection(unused) if self._beside(name).is_file()}

    def _beside(self, name: str) -> RemoteLocation:
        return self._target if name == self._target.name else self._target.parent.child(Path(name).name)

    def _read_journal(self) -> _Journal | None:
        location = self._beside(self._journal_name)
        try:
            return msgspec.convert(location.read_json(), _Journal)
        except NotFoundError:
            return None
        except (FormatError, msgspec.ValidationError) as error:
            raise FormatError(f"{location}, which an earlier upload left, is damaged. Delete it.") from error

    def _write_journal(self, journal: _Journal) -> None:
        with self.receive(self._journal_name) as path:
            path.write_bytes(msgspec.json.encode(journal))
        self._journal = journal

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._beside(name).delete()


@contextlib.contextmanager
def uploading(target: RemoteLocation, key: str | None, in_use: InUse) -> Iterator[Upload]:
    """`drafting` for a store."""
    upload = Upload(target, key)
    upload.begin(in_use)
    try:
        yield upload
    except BaseException as error:
        with contextlib.suppress(WeightportError):  # The store may be what failed; the next run clears up.
            upload.abandon(in_use, keep_finished=can_resume_after(error))
        raise
