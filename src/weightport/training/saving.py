"""Writing a step, alone or together with the other processes of a job."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from weightport.core.errors import NotFoundError, StorageError, WeightportError
from weightport.engine.writing import write_file
from weightport.formats import safetensors
from weightport.sources.pieces import STEP_KEY
from weightport.sources.step_records import Record
from weightport.storage.files import explained
from weightport.tensors.checkpoint import Checkpoint
from weightport.training import division
from weightport.training.capture import Captured
from weightport.training.processes import Peers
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
    peers: Peers | None

    def __call__(self) -> None:
        if self.peers is None:
            with self.run.saving(self.record.step, self.overwrite, self.retention) as folder:
                self._write(self.captured.checkpoint, folder / self.record.state_files[0])
                self.record.write(folder)
        elif self.peers.index == 0:
            self._lead(self.peers)
        else:
            self._follow(self.peers)

    def _lead(self, peers: Peers) -> None:
        """Divide the state, and publish the step once every file is durable."""
        others = range(1, peers.size)
        with sharing_failures(peers):
            offers = [division.offer(self.record.step, self.captured)]
            offers += [peers.receive("offer", other, division.Offer) for other in others]
            divided = division.divide(offers)
            kinds = {name: kind for offer in offers for name, kind in offer.kinds.items()}
            record = replace(self.record, kinds=kinds, local=divided.local)
            with self.run.saving(record.step, self.overwrite, self.retention) as folder:
                for other in others:
                    peers.send("share", other, (str(folder.relative_to(self.run.folder)), divided.shares[other]))
                self._write_share(divided.shares[0], divided.metadata, folder / record.state_files[0])
                for other in others:
                    peers.receive("written", other, type(None))
                if absent := [name for name in record.state_files if not (folder / name).exists()]:
                    raise StorageError(f"{folder} lacks {absent[0]}. All processes must save to one shared folder.")
                record.write(folder)
        for other in others:
            peers.send("published", other)

    def _follow(self, peers: Peers) -> None:
        with sharing_failures(peers):
            peers.send("offer", 0, division.offer(self.record.step, self.captured))
            draft, share = peers.receive("share", 0, tuple[str, list[str]])
        # Process 0 answers a failed write with the first cause, which may be its own failure that removed the draft.
        with contextlib.suppress(StorageError, NotFoundError), sharing_failures(peers):
            if not (folder := self.run.folder / draft).is_dir():
                raise StorageError(f"{folder} is gone, or is not shared. All processes must save to one shared folder.")
            self._write_share(share, {}, folder / self.record.state_files[peers.index])
            peers.send("written", 0)
        peers.receive("published", 0, type(None))

    def _write_share(self, share: list[str], metadata: Mapping[str, str], path: Path) -> None:
        tensors = self.captured.checkpoint.items()
        pieces = {piece: part for name, tensor in tensors for piece, part in division.pieces_of(name, tensor).items()}
        self._write(Checkpoint({piece: pieces[piece] for piece in share}, metadata=metadata), path)

    def _write(self, checkpoint: Checkpoint, path: Path) -> None:
        stamped = replace(checkpoint, metadata={**checkpoint.metadata, STEP_KEY: str(self.record.step)})
        with explained(f"write step {self.record.step} to", self.run.folder):
            write_file(safetensors.layout(stamped), path)


@contextlib.contextmanager
def sharing_failures(peers: Peers | None) -> Iterator[None]:
    """Pass an error on to the processes that wait for this one, so that they fail at once and for the same reason."""
    try:
        yield
    except BaseException as failure:
        if peers is not None:
            topics = ("offer", "written") if peers.index else ("share", "published")
            for other, topic in product([0] if peers.index else range(1, peers.size), topics):
                with contextlib.suppress(WeightportError):
                    peers.send(topic, other, failure)
        raise
