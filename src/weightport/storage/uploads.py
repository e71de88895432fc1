"""Publishing on a store, which cannot rename: each file is uploaded whole under a name that nothing uses yet."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from weightport.core.errors import NotFoundError, StorageError, WeightportError
from weightport.storage.files import explained
from weightport.storage.publish import DRAFT_SUFFIX, can_resume_after
from weightport.storage.remote import RemoteLocation


class Upload:
    """What a `Draft` is to a local folder. A journal beside the target lists the files that may be left over."""

    def __init__(self, target: RemoteLocation, key: str | None) -> None:
        self._target, self._key = target, key
        self._journal = self._beside(f".{target.name}{DRAFT_SUFFIX}")
        self._finished: set[str] = set()
        self._owner: str | None = None

    def finished(self) -> set[str]:
        """The names that an interrupted run with the same key completed."""
        return self._finished

    def has(self, name: str) -> bool:
        """Whether this run has uploaded a shard. Under the target's own name, the old output may still lie."""
        return name != self._target.name and self._beside(name).is_file()

    def announce(self, names: Sequence[str], obsolete: Sequence[str]) -> None:
        """Say what `publish` will be given, before any of it is received."""
        self._delete(self._finished.difference(names))
        if len(names) > 1 or obsolete:
            owner = os.urandom(8).hex()
            with self.receive(self._journal.name) as path:
                path.write_text(json.dumps({"owner": owner, "key": self._key, "new": names, "old": obsolete}))
            self._owner = owner

    @contextlib.contextmanager
    def receive(self, name: str) -> Iterator[Path]:
        """Where to create the file `name`, which is uploaded once the block ends."""
        with explained("stage", self._beside(name)), tempfile.TemporaryDirectory(prefix="weightport-") as folder:
            yield Path(folder, "part")
            if self._owner is not None and not self.is_ours():
                raise StorageError(f"Another writer has begun to replace {self._target}, so this one stops.")
            self._beside(name).upload(Path(folder, "part"))

    def publish(self, names: Sequence[str], obsolete: Sequence[str] = ()) -> None:
        """Receiving the last name made the output visible; what is left is to delete the old one."""
        self._delete(obsolete)
        if self._owner is not None:
            self._journal.delete()

    def is_ours(self) -> bool:
        return self._owner is not None and self._read_journal().get("owner") == self._owner

    def clear(self, in_use: Callable[[], Collection[str]], keep_finished: bool) -> None:
        """Delete what the journal lists and the visible output does not use."""
        if not (journal := self._read_journal()):
            return
        unused = {*journal["new"], *journal["old"]}.difference(in_use())
        if keep_finished and self._key is not None and journal["key"] == self._key:
            self._finished = {name for name in unused.intersection(journal["new"]) if self._beside(name).is_file()}
        self._delete(unused - self._finished if keep_finished else unused)
        if not (keep_finished and self._finished):
            self._journal.delete()

    def _beside(self, name: str) -> RemoteLocation:
        return self._target if name == self._target.name else self._target.parent.child(Path(name).name)

    def _read_journal(self) -> Any:
        try:
            return self._journal.read_json()
        except NotFoundError:
            return {}

    def _delete(self, names: Iterable[str]) -> None:
        for name in names:
            self._beside(name).delete()


@contextlib.contextmanager
def uploading(target: RemoteLocation, key: str | None, in_use: Callable[[], Collection[str]]) -> Iterator[Upload]:
    """`drafting` for a store. `in_use` lists the files of the output that is visible now."""
    upload = Upload(target, key)
    upload.clear(in_use, keep_finished=True)
    try:
        yield upload
    except BaseException as error:
        with contextlib.suppress(WeightportError):  # The store may be what failed; the next run clears up.
            if upload.is_ours():
                upload.clear(in_use, keep_finished=can_resume_after(error))
        raise
