"""The one atomic publisher: write beside the target, sync, rename, sync the folder."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from weightport.core.errors import StorageError
from weightport.storage import system
from weightport.storage.checksums import xxh3
from weightport.storage.files import explained
from weightport.storage.output import write_small_file

DRAFT_SUFFIX = ".weightport-tmp"
_JOURNAL, _KEY, _PART = ".journal", ".key-", ".part-"


class Draft:
    """A hidden folder beside the target, where outputs are made under their final names."""

    def __init__(self, folder: Path, key: str | None = None) -> None:
        self.folder = folder
        self.key = key

    def finished(self) -> set[str]:
        """The names that `receive` has completed, in this run or in an interrupted one with the same key."""
        return {path.name for path in self.folder.iterdir() if not path.name.startswith(".")}

    def reserved(self) -> Collection[str]:
        """The names that another writer may still write to. Here the lock keeps all others out."""
        return ()

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def announce(self, names: Sequence[str], obsolete: Sequence[str]) -> None:
        """Say what `publish` will be given. Only a store needs to know, where nothing hides unfinished files."""

    @contextlib.contextmanager
    def receive(self, name: str) -> Iterator[Path]:
        """Where to create the file `name`, in any process that sees the folder. It counts once the block ends."""
        part = self.folder / f"{_PART}{os.urandom(8).hex()}"
        with explained("write", self.folder.with_name(name)):
            self._require_current()
            yield part
            self._require_current()
            os.replace(part, self.folder / name)

    def _require_current(self) -> None:
        if self.key is not None and not self.is_current():
            raise StorageError(
                f"The draft {self.folder} is gone or belongs to another conversion. "
                "Workers must see the output's folder under the same path as the client."
            )

    def is_current(self) -> bool:
        """Whether the folder holds work done under our key."""
        return self.key is not None and (self.folder / f"{_KEY}{self.key}").exists()

    def publish(self, names: Sequence[str], obsolete: Sequence[str] = ()) -> None:
        """Move synced files or folders into place, then delete the `obsolete` files there.

        The last name makes the new output visible; those before it must not be in use yet.
        """
        if len(names) > 1 or obsolete:
            # Lets the next run undo or finish this if we die halfway.
            write_small_file(self.folder / _JOURNAL, json.dumps([names, obsolete]).encode())
            system.sync_folder(self.folder)
        for name in names[:-1]:
            self._move(name)
        if len(names) > 1:
            system.sync_folder(self.folder.parent)
        self._move(names[-1])
        system.sync_folder(self.folder.parent)
        self.settle()

    def _move(self, name: str) -> None:
        source, target = self.folder / name, self.folder.parent / name
        if source.is_dir():
            system.sync_folder(source)
        elif target.is_file():
            shutil.copymode(target, source)  # A private file stays private.
        os.replace(source, target)

    def settle(self) -> None:
        """Remove what publishing left: the old output if the new one became visible, else the new one's parts."""
        journal = self.folder / _JOURNAL
        try:
            names, obsolete = json.loads(journal.read_bytes())
        except (FileNotFoundError, ValueError):  # A torn journal means that nothing had moved yet.
            return
        for name in names[:-1] if (self.folder / names[-1]).exists() else obsolete:
            (self.folder.parent / Path(name).name).unlink(missing_ok=True)
        journal.unlink()

    def clear(self, keep_finished: bool = False) -> None:
        """Remove the draft, or only what a resumed run could not use."""
        if not self.folder.exists():
            return
        self.settle()
        if keep_finished and self.is_current() and self.finished():
            for part in self.folder.glob(f"{_PART}*"):
                part.unlink(missing_ok=True)
        else:
            shutil.rmtree(self.folder)


@contextlib.contextmanager
def drafting(target: Path, key: str | None = None) -> Iterator[Draft]:
    """A draft for `target`. Writers of one target take turns, and each clears what a dead one left.

    With a `key` that stands for the content, an interrupted draft keeps its finished files for a run with that key.
    """
    with explained("write", target):
        if target.exists() and not (target.is_file() or target.is_dir()):
            raise StorageError(f"Cannot write {target}: it is a device or a pipe, and would be replaced. Name a file.")
        make_folders(target.parent)
        hidden = _hidden_name(target.name)
        draft = Draft(target.absolute().with_name(f"{hidden}{DRAFT_SUFFIX}"), key)
        with locked(target.with_name(f"{hidden}.lock{DRAFT_SUFFIX}")):
            draft.clear(keep_finished=True)
            draft.folder.mkdir(exist_ok=True)
            if key is not None:
                (draft.folder / f"{_KEY}{key}").touch()
            try:
                yield draft
            except BaseException as error:
                # Another process may still be writing here. The next run clears up, and this error is the one to tell.
                with contextlib.suppress(OSError):
                    draft.clear(keep_finished=can_resume_after(error))
                raise
            draft.clear()


def _hidden_name(name: str) -> str:
    """A name that stands for `name`, and leaves room for a suffix within the usual 255 bytes."""
    spelt = os.fsencode(name)
    return f".{name}" if len(spelt) <= 200 else f".{xxh3(memoryview(spelt)):016x}"


def can_resume_after(error: BaseException) -> bool:
    """A fault in the data would only come again."""
    return not isinstance(error, ValueError)


def publish_bytes(target: Path, data: bytes) -> None:
    """Replace a small file atomically."""
    with drafting(target) as draft:
        write_small_file(draft.folder / target.name, data)
        draft.publish([target.name])


def make_folders(folder: Path) -> None:
    """Create a folder and its parents, durably."""
    if not folder.is_dir():
        if folder.is_file():
            raise NotADirectoryError(errno.ENOTDIR, f"{folder} is a file, not a folder")
        make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        system.sync_folder(folder.parent)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock between processes, through a file that exists only meanwhile."""
    while True:
        with open(path, "ab") as file:
            system.lock(file.fileno())
            # The last holder deleted its file, and a lock on that one excludes nobody.
            if not _is_at(file.fileno(), path):
                continue
            try:
                yield
            finally:
                with contextlib.suppress(PermissionError):  # Windows deletes no open file.
                    path.unlink(missing_ok=True)
            return


def _is_at(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False
