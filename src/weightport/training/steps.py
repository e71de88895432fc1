"""A run's folder of steps: finding, opening, publishing and deleting them."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from weightport.core.errors import NotFoundError, StorageError, WeightportError
from weightport.formats.request import Request
from weightport.sources import shards
from weightport.sources.pieces import STEP_KEY
from weightport.sources.sniffing import read_file
from weightport.sources.step_records import RECORD_FILE, STATE_FILE, Metrics, Record
from weightport.storage import system
from weightport.storage.files import explained
from weightport.storage.locations import LocalLocation, Location
from weightport.storage.publish import Draft, drafting
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.skeleton import restore_skeleton
from weightport.training.retention import Retention

# These search a whole listing at once, in which a slash stands on both sides of every name.
_STEP = re.compile(r"/checkpoint_(0|[1-9][0-9]*)(?=/)")
# No system swaps two folders portably, so a step that is being overwritten waits under this name and still counts.
_REPLACED = re.compile(r"/\.checkpoint_(0|[1-9][0-9]*)\.weightport-replaced(?=/)")

_lock_holders: set[tuple[Path, int]] = set()
"""The folders that this process is changing, each with the thread that does so."""


@dataclass(frozen=True)
class Run:
    """A folder may hold thousands of steps, so only those that matter are looked into."""

    folder: Path

    def steps(self, last: int | None = None) -> list[int]:
        """Our steps, or the `last` of them, ascending. A `checkpoint_N` that something else wrote is not one."""
        found: list[int] = []
        for step in reversed(self._numbers(_STEP, _REPLACED)):
            if self._find(step) is not None:
                found.append(step)
            elif not any(map(os.path.lexists, self._places(step))):
                return self.steps(last)  # A writer has just pruned it, so there is a newer one that the listing lacks.
            if len(found) == last:
                break
        return found[::-1]

    def latest(self) -> int | None:
        return max(self.steps(last=1), default=None)

    def record(self, step: int) -> Record:
        return Record.read(LocalLocation(self._require(step)), step)

    def open(
        self, step: int | None, check: Callable[[Record, Path], object] = lambda *_: None
    ) -> tuple[Record, Checkpoint]:
        """A step's record and state; by default the latest's. `check` may refuse it before the state is opened."""
        while True:
            if (number := self.latest() if step is None else step) is None:
                raise self._empty()
            folder = None
            try:
                folder = self._require(number)
                record = Record.read(LocalLocation(folder), number)
                check(record, folder)
                return record, _open_state(LocalLocation(folder), record)
            except NotFoundError:
                was_just_moved = step is None if folder is None else not folder.exists()
                if not was_just_moved:
                    raise

    def check_free(self, step: int, overwrite: bool) -> None:
        if not overwrite and (latest := self.latest()) is not None and step <= latest:
            raise StorageError(
                f"Cannot save step {step}: {self.folder} already has step {latest}. "
                "Resume from it, use another folder, or pass overwrite=True."
            )
        target = self._home(step)
        with explained("list", target):
            is_empty = not os.path.lexists(target) or (target.is_dir() and not os.listdir(target))
        if not is_empty and self._find(step) is None:
            raise StorageError(f"Cannot save step {step}: {target} exists and is not weightport's. Move it away.")

    @contextlib.contextmanager
    def saving(self, step: int, overwrite: bool, retention: Retention) -> Iterator[Path]:
        """An empty folder for a step's files. It is published when the block ends, and only then do old steps go."""
        with self._changing() as draft:
            self.check_free(step, overwrite)
            target = self._home(step)
            (draft.folder / target.name).mkdir()
            yield draft.folder / target.name
            try:
                if target.is_dir():
                    os.rename(target, self._replaced(step))
                draft.publish([target.name])
            finally:
                self._settle_overwrite(step, draft)
            with explained(f"delete old steps, though step {step} is saved, in", self.folder):
                self._discard([self._home(old) for old in self._expired(retention) if old != step], draft)

    def delete(self, step: int) -> None:
        self._require(step)  # Before the lock, which would create the folder.
        with self._changing() as draft:
            self._discard([self._require(step)], draft)

    def _expired(self, retention: Retention) -> list[int]:
        if retention.keeps_all:
            return []
        listed, first_recent = self._numbers(_STEP), self.steps(last=retention.keep or 1)[0]
        old = [step for step in listed if step < first_recent and not retention.is_periodic(step)]
        metrics = dict(self._readable_metrics(listed if old and retention.best_metric else old))
        best = retention.ranked(metrics)[: retention.keep_best]
        return [step for step in old if step in metrics and step not in best]

    def _readable_metrics(self, steps: Iterable[int]) -> Iterator[tuple[int, Metrics]]:
        """The rest are not ours, or are damaged or newer. One may be the best, so they are the user's to delete."""
        for step in steps:
            with contextlib.suppress(WeightportError):
                yield step, Record.read(LocalLocation(self._home(step)), step).metrics

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Draft]:
        if (holder := (self.folder, threading.get_ident())) in _lock_holders:
            raise StorageError(
                f"Cannot change {self.folder} from a signal handler that has interrupted a save there. "
                "Have the handler set a flag, and save from the training loop."
            )
        try:
            _lock_holders.add(holder)
            # One draft serves every step, so writers take turns, and each clears whatever a dead one left.
            with explained("write to", self.folder), drafting(self.folder / "checkpoint") as draft:
                for step in self._numbers(_REPLACED):
                    self._settle_overwrite(step, draft)
                yield draft
        finally:
            _lock_holders.discard(holder)

    def _settle_overwrite(self, step: int, draft: Draft) -> None:
        """Finish an overwrite if the new step arrived, and undo it if not."""
        if not self._replaced(step).exists():
            return
        if self._home(step).exists():
            self._discard([self._replaced(step)], draft)
        else:
            os.rename(self._replaced(step), self._home(step))

    def _discard(self, folders: Sequence[Path], draft: Draft) -> None:
        """Move folders into the draft, which is deleted, so that no half-deleted step is ever seen."""
        for folder in folders:
            os.rename(folder, draft.folder / folder.name)
        if folders:
            system.sync_folder(self.folder)

    def _numbers(self, *patterns: re.Pattern[str]) -> list[int]:
        with explained("list", self.folder):
            listing = "/".join(["", *os.listdir(self.folder), ""]) if os.path.lexists(self.folder) else ""
        return sorted({int(number) for pattern in patterns for number in pattern.findall(listing)})

    def _find(self, step: int) -> Path | None:
        with explained("open", self._home(step)):
            return next(filter(_is_ours, self._places(step)), None)

    def _require(self, step: int) -> Path:
        if (folder := self._find(step)) is not None:
            return folder
        if last := self.steps(last=10):
            raise NotFoundError(f"{self.folder} has no step {step}. Its last steps are {last}.")
        raise self._empty()

    def _empty(self) -> NotFoundError:
        return NotFoundError(f"{self.folder} holds no step. Check `manager.steps()` before restoring.")

    def _places(self, step: int) -> Iterator[Path]:
        """Where to look for a step, in the order in which an overwrite moves it."""
        yield self._home(step)
        yield self._replaced(step)
        yield self._home(step)

    def _home(self, step: int) -> Path:
        return self.folder / f"checkpoint_{step}"

    def _replaced(self, step: int) -> Path:
        return self.folder / f".checkpoint_{step}.weightport-replaced"


def _is_ours(folder: Path) -> bool:
    """A step that has lost its record is still ours, so that it is reported and not skipped."""
    if (folder / RECORD_FILE).exists():
        return True
    for path in folder.glob("*.safetensors"):
        if STATE_FILE.fullmatch(path.name):
            with contextlib.suppress(WeightportError), read_file(Request(LocalLocation(path))) as state:
                return STEP_KEY in state.metadata
    return False


def _open_state(folder: Location, record: Record) -> Checkpoint:
    """The state in a step's folder, from just the files that its record names."""
    record.require_state_files(folder)
    with contextlib.ExitStack() as on_failure:
        state = on_failure.enter_context(shards.read_shards(Request(folder), record.state_files))
        record.require_own(state, folder)
        on_failure.pop_all()
    return restore_skeleton(state)
