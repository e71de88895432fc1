"""Writing a step, alone or together with the other processes of a job."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from weightport.core.errors import StorageError, WeightportError
from weightport.engine.writing import write_file
from weightport.formats import safetensors
from weightport.sources.pieces import STEP_KEY
from weightport.storage.files import explained
from weightport.tensors.checkpoint import Checkpoint
from weightport.training import sharing
from weightport.training.capture import Captured
from weightport.training.processes import Team
from weightport.training.records import Record
from weightport.training.retention import Retention
from weightport.training.steps import Run


@dataclass(frozen=True)
class Save:
    """One call of `CheckpointManager.save`, ready to run on any thread."""

    run: Run
    retention: Retention
    overwrite: bool
    record: Record
    captured: Captured
    team: Team | None

    def __call__(self) -> None:
        if self.team is None:
            with self.run.saving(self.record.step, self.overwrite, self.retention) as folder:
                self._write(self.captured.checkpoint, folder / self.record.state_file(0))
                self.record.write(folder)
        elif self.team.index == 0:
            self._lead(self.team)
        else:
            self._follow(self.team)

    def _lead(self, team: Team) -> None:
        """Divide the state, and publish the step once every file is durable."""
        others = range(1, team.size)
        with telling_failures(team):
            offers = [sharing.offer(self.record.step, self.captured)]
            offers += [team.receive("offer", other, sharing.Offer) for other in others]
            division = sharing.divide(offers)
            kinds = {name: kind for offer in offers for name, kind in offer.kinds.items()}
            record = replace(self.record, kinds=kinds, local=division.local)
            with self.run.saving(record.step, self.overwrite, self.retention) as folder:
                for other in others:
                    team.send("share", other, (str(folder.relative_to(self.run.folder)), division.shares[other]))
                self._write_share(division.shares[0], division.metadata, folder / record.state_file(0))
                for other in others:
                    team.receive("written", other, type(None))
                if absent := [name for name in record.state_files if not (folder / name).exists()]:
                    raise StorageError(f"{folder} lacks {absent[0]}. All processes must save to one shared folder.")
                record.write(folder)
        for other in others:
            team.send("published", other)

    def _follow(self, team: Team) -> None:
        with telling_failures(team):
            team.send("offer", 0, sharing.offer(self.record.step, self.captured))
            draft, share = team.receive("share", 0, tuple[str, list[str]])
        # Process 0 answers a failed write with the first cause, which may be its own failure that removed the draft.
        with contextlib.suppress(StorageError), telling_failures(team):
            if not (folder := self.run.folder / draft).is_dir():
                raise StorageError(f"{folder} is gone, or is not shared. All processes must save to one shared folder.")
            self._write_share(share, {}, folder / self.record.state_file(team.index))
            team.send("written", 0)
        team.receive("published", 0, type(None))

    def _write_share(self, share: list[str], metadata: Mapping[str, str], path: Path) -> None:
        tensors = self.captured.checkpoint.items()
        pieces = {piece: part for name, tensor in tensors for piece, part in sharing.pieces_of(name, tensor).items()}
        self._write(Checkpoint({piece: pieces[piece] for piece in share}, metadata=metadata), path)

    def _write(self, checkpoint: Checkpoint, path: Path) -> None:
        stamped = replace(checkpoint, metadata={**checkpoint.metadata, STEP_KEY: str(self.record.step)})
        with explained(f"write step {self.record.step} to", self.run.folder):
            write_file(safetensors.layout(stamped), path)


@contextlib.contextmanager
def telling_failures(team: Team | None) -> Iterator[None]:
    """Pass an error on to the processes that wait for this one, so that they fail at once and for the same reason."""
    try:
        yield
    except BaseException as failure:
        if team is not None:
            topics, others = (
                (("offer", "written"), [0]) if team.index else (("share", "published"), range(1, team.size))
            )
            for other in others:
                for topic in topics:
                    with contextlib.suppress(WeightportError):
                        team.send(topic, other, failure)
        raise
