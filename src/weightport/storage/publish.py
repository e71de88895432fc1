"""The one atomic publisher: write beside the target, sync, rename, sync the folder."""

import contextlib
import errno
import json
import os
import shutil
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from weightport.core.errors import StorageError
from weightport.storage import system
from weightport.storage.checksums import xxh3
from weightport.storage.files import explained
from weightport.storage.output import write_small_file

DRAFT_SUFFIX = ".weightport-tmp"
_JOURNAL, _KEY, _PART = ".moves", ".key-", ".part-"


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
        *parts, last = names
        home = self.folder.parent
        if parts or obsolete:
            # Lets the next run undo or finish this if we die halfway.
            journal = [last, _stamps(self.folder, parts), _stamps(home, obsolete)]
            write_small_file(self.folder / _JOURNAL, json.dumps(journal).encode())
            system.sync_folder(self.folder)
        for name in parts:
            self._move(name, obsolete)
        if parts:
            system.sync_folder(home)
        self._move(last, obsolete)
        system.sync_folder(home)
        self.settle()

    def _move(self, name: str, obsolete: Sequence[str]) -> None:
        source, target = self.folder / name, self.folder.parent / name
        replaced = (self.folder.parent / old for old in (name, *reversed(obsolete)))
        if source.is_dir():
            system.sync_folder(source)
        elif old := next(filter(Path.is_file, replaced), None):
            _copy_mode(old, source)
        os.replace(source, target)

    def settle(self) -> None:
        """Remove what publishing left: the old output if the new one became visible, else the new one's parts."""
        journal = self.folder / _JOURNAL
        try:
            last, parts, obsolete = json.loads(journal.read_bytes())
        except (FileNotFoundError, ValueError):  # A torn journal means that nothing had moved yet.
            return
        home = self.folder.parent
        left = parts if (self.folder / last).exists() else obsolete
        # Since a run died, another program may have written files of the same names.
        ours = [name for name, stamp in _stamps(home, left).items() if stamp == left[name]]
        for position, name in enumerate(ours):
            (home / Path(name).name).unlink(missing_ok=True)
            if position == 0:  # An old index comes first. Brought back by a power cut, it would hide the new output.
                system.sync_folder(home)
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


def _stamps(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """For each file that exists, what tells it from a later one of its name."""
    stamps = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            status = (folder / name).lstat()
            stamps[name] = f"{status.st_size} {status.st_mtime_ns}"
    return stamps


def _copy_mode(old: Path, new: Path) -> None:
    """A private output stays private. Some mounts give all files one mode, and refuse even to set that."""
    if (mode := old.stat().st_mode) != new.stat().st_mode:
        new.chmod(stat.S_IMODE(mode))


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
        with locked(draft.folder.with_name(f"{hidden}.lock{DRAFT_SUFFIX}")):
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
        with open(path, "ab") as file, contextlib.ExitStack() as release:
            system.lock(file.fileno())
            release.callback(system.unlock, file.fileno())
            # The last holder deleted its file, and a lock on that one excludes nobody.
            if _is_at(file.fileno(), path):
                release.callback(_delete_lock_file, path, file)
                yield
                return


def _delete_lock_file(path: Path, file: BinaryIO) -> None:
    if sys.platform == "win32":
        file.close()  # Windows deletes no open file, so this one also stays for as long as another writer waits on it.
    with contextlib.suppress(PermissionError):
        path.unlink(missing_ok=True)


def _is_at(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False
