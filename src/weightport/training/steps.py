"""A run's folder of steps: finding, opening, publishing and deleting them."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from weightport.core.errors import FormatError, NotFoundError, StorageError, WeightportError
from weightport.formats.request import Request
from weightport.sources import shards
from weightport.sources.pieces import STEP_KEY
from weightport.sources.sniffing import read_file
from weightport.storage import system
from weightport.storage.files import explained
from weightport.storage.locations import LocalLocation
from weightport.storage.publish import Draft, drafting
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.skeleton import restore_skeleton
from weightport.training.records import ADVICE, RECORD_FILE, Record
from weightport.training.retention import Retention

_STEP = re.compile(r"checkpoint_(0|[1-9][0-9]*)")
# No system swaps two folders portably, so a step that is being overwritten waits under this name and still counts.
_REPLACED = re.compile(rf"\.{_STEP.pattern}\.weightport-replaced")


@dataclass(frozen=True)
class Run:
    folder: Path

    def steps(self) -> dict[int, Path]:
        """Our steps in ascending order. A `checkpoint_N` that something else wrote is none of them."""
        with explained("list", self.folder):
            while True:
                names = os.listdir(self.folder) if os.path.lexists(self.folder) else []
                matches = [match for pattern in (_REPLACED, _STEP) for match in map(pattern.fullmatch, names) if match]
                found = {int(match[1]): self.folder / match[0] for match in matches if _is_ours(self.folder / match[0])}
                # If a writer has pruned one meanwhile, there is a newer one that the listing lacks.
                if all(os.path.lexists(self.folder / match[0]) for match in matches):
                    return dict(sorted(found.items()))

    def open(
        self, step: int | None, check: Callable[[Record, Path], object] | None = None
    ) -> tuple[Record, Checkpoint]:
        """A step's record and state; by default the latest's. `check` may refuse it before the state is opened."""
        while True:
            number, folder = self._find(step)
            try:
                record = Record.read(folder, number)
                if check is not None:
                    check(record, folder)
                return record, _open_state(folder, record)
            except NotFoundError:
                if folder.exists():  # Otherwise a writer has just pruned it.
                    raise

    def _find(self, step: int | None) -> tuple[int, Path]:
        steps = self.steps()
        if not steps:
            raise NotFoundError(f"{self.folder} holds no step. Check `manager.steps()` before restoring.")
        step = max(steps) if step is None else step
        if step not in steps:
            raise NotFoundError(f"{self.folder} has no step {step}. Its last steps are {list(steps)[-10:]}.")
        return step, steps[step]

    def check_free(self, step: int, overwrite: bool) -> None:
        steps, target = self.steps(), self._home(step)
        if steps and step <= max(steps) and not overwrite:
            raise StorageError(
                f"Cannot save step {step}: {self.folder} already has step {max(steps)}. "
                "Resume from it, use another folder, or pass overwrite=True."
            )
        if os.path.lexists(target) and step not in steps and not (target.is_dir() and not os.listdir(target)):
            raise StorageError(f"Cannot save step {step}: {target} exists and is not weightport's. Move it away.")

    @contextlib.contextmanager
    def saving(self, step: int, overwrite: bool, retention: Retention) -> Iterator[Path]:
        """An empty folder for a step's files. It is published when the block ends, and only then do old steps go."""
        with self._changing() as draft:
            self.check_free(step, overwrite)
            target = self._home(step)
            (draft.folder / target.name).mkdir()
            yield draft.folder / target.name
            if target.is_dir():
                os.rename(target, self.folder / f".{target.name}.weightport-replaced")
            try:
                draft.publish([target.name])
            finally:
                self._settle_replaced(draft)
            steps = self.steps()
            expired = retention.expired(list(steps), lambda old: Record.read(steps[old], old).metrics)
            with explained(f"delete old steps, though step {step} is saved, in", self.folder):
                self._discard([steps[old] for old in expired if old != step], draft)

    def delete(self, step: int) -> None:
        with self._changing() as draft:
            self._discard([self._find(step)[1]], draft)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Draft]:
        # One draft serves every step, so writers take turns, and each clears whatever a dead one left.
        with drafting(self.folder / "checkpoint") as draft:
            self._settle_replaced(draft)
            yield draft

    def _settle_replaced(self, draft: Draft) -> None:
        """Finish an overwrite if the new step arrived, and undo it if not."""
        for match in filter(None, map(_REPLACED.fullmatch, os.listdir(self.folder))):
            if (home := self._home(int(match[1]))).exists():
                self._discard([self.folder / match[0]], draft)
            else:
                os.rename(self.folder / match[0], home)

    def _discard(self, folders: Sequence[Path], draft: Draft) -> None:
        """Move folders into the draft, which is deleted, so that no half-deleted step is ever seen."""
        for folder in folders:
            os.rename(folder, draft.folder / folder.name)
        if folders:
            system.sync_folder(self.folder)

    def _home(self, step: int) -> Path:
        return self.folder / f"checkpoint_{step}"


def _is_ours(folder: Path) -> bool:
    """A step that has lost its record is still ours, so that it is reported and not skipped."""
    if (folder / RECORD_FILE).exists():
        return True
    for path in folder.glob("state*.safetensors"):
        with contextlib.suppress(WeightportError), read_file(Request(LocalLocation(path))) as state:
            return STEP_KEY in state.metadata
    return False


def _open_state(folder: Path, record: Record) -> Checkpoint:
    """The state in a step's folder, from just the files that its record names."""
    if absent := [name for name in record.state_files if not (folder / name).is_file()]:
        raise NotFoundError(f"{folder} has lost {absent[0]}. {ADVICE}")
    state = shards.read_shards(Request(LocalLocation(folder)), record.state_files)
    if state.metadata.get(STEP_KEY) != str(record.step):
        state.close()
        raise FormatError(f"{folder} holds a state file that is not from step {record.step}. {ADVICE}")
    return restore_skeleton(state)
