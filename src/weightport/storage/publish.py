"""The one atomic publisher: write beside the target, sync, rename, sync the folder."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from weightport.storage import system
from weightport.storage.files import explained
from weightport.storage.output import write_small_file

DRAFT_SUFFIX = ".weightport-tmp"
_JOURNAL = ".journal"


class Draft:
    """A hidden folder beside the target, where outputs are made under their final names."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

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

    def discard(self) -> None:
        if self.folder.exists():
            self.settle()
            shutil.rmtree(self.folder)


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Draft]:
    """An empty draft for `target`. Writers of one target take turns, and each clears what a dead one left."""
    with explained("write", target):
        make_folders(target.parent)
        draft = Draft(target.with_name(f".{target.name}{DRAFT_SUFFIX}"))
        with locked(target.with_name(f".{target.name}.lock{DRAFT_SUFFIX}")):
            draft.discard()
            draft.folder.mkdir()
            try:
                yield draft
            finally:
                draft.discard()


def publish_bytes(target: Path, data: bytes) -> None:
    """Replace a small file atomically."""
    with drafting(target) as draft:
        write_small_file(draft.folder / target.name, data)
        draft.publish([target.name])


def make_folders(folder: Path) -> None:
    """Create a folder and its parents, durably."""
    if not folder.is_dir():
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
