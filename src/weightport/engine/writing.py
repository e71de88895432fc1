"""Writing a layout: each block goes from its source to its final offset, on whichever thread is free."""

from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from weightport.core.scratch import scratch
from weightport.core.threads import Task, call_each, run_tasks
from weightport.engine.layout import Layout
from weightport.storage.checksums import CHUNK_BYTES, Digest, chunk_count, chunks_within, digest_chunk
from weightport.storage.output import Output
from weightport.tensors import blocks
from weightport.tensors.kernels import as_bytes
from weightport.tensors.reading import batch_tasks, read_whole, run_reads
from weightport.tensors.regions import Region, contiguous_runs, tiles
from weightport.tensors.tensor import Tensor

Progress = Callable[[int], object]

_UNKNOWN = -1


def write_file(layout: Layout, path: Path, progress: Progress | None = None) -> None:
    """Create `path` durably. `progress` is told, from any thread, each number of tensor bytes done."""
    with Output(path, layout.size) as output:
        writer = _Writer(layout, output, progress or (lambda _: None))
        run_reads(writer.tasks(), writer.tensors, blocks.file_block_shape)
        writer.finish_digests()
        output.patch(layout.frame(writer.digests))


class _Writer:
    def __init__(self, layout: Layout, output: Output, progress: Progress) -> None:
        self.tensors = [tensor.raw for tensor in layout.tensors]
        self._sizes = [tensor.nbytes for tensor in self.tensors]
        self._offsets, self._digest = layout.offsets, layout.digest
        self._output, self._progress = output, progress
        # The others are one chunk each, and are written in batches.
        self._large = [index for index, size in enumerate(self._sizes) if size > min(CHUNK_BYTES, blocks.BLOCK_BYTES)]
        self.digests: list[list[int]] = [[]] * len(self.tensors)

    def tasks(self) -> list[Task]:
        tasks: list[Task] = []
        first = 0
        for large in [*self._large, len(self.tensors)]:
            tasks += batch_tasks(self._write_batch, range(first, large), self._sizes[first:large])
            if large < len(self.tensors):
                if self._digest:
                    self.digests[large] = [_UNKNOWN] * chunk_count(self._sizes[large])
                tensor = blocks.flat_if_in_order(self.tensors[large])
                regions = tiles(tensor.shape, blocks.file_block_shape(tensor))
                tasks += [partial(self._write_block, large, tensor, region) for region in regions]
            first = large + 1
        return tasks

    def _write_batch(self, indices: Sequence[int]) -> None:
        """Write neighbouring small tensors, and the gaps between them, with one call."""
        offsets, sizes, digest = self._offsets, self._sizes, self._digest
        start = offsets[indices[0]]
        size = offsets[indices[-1]] + sizes[indices[-1]] - start
        payload = sum(sizes[indices[0] : indices[-1] + 1])
        with scratch((size,)) as window:
            if payload < size:
                window.fill(0)
            data = window.data
            parts = [data[(at := offsets[index] - start) : at + sizes[index]] for index in indices]
            read_whole([(self.tensors[index], part) for index, part in zip(indices, parts, strict=True)])
            if digest:
                for index, part in zip(indices, parts, strict=True):
                    self.digests[index] = [digest(part)] if part else []
            self._output.write(start, data)
        self._output.flush(start, size)
        self._progress(payload)

    def _write_block(self, index: int, tensor: Tensor, region: Region) -> None:
        starts, length = contiguous_runs(region, tensor.shape, tensor.type.itemsize)
        offset = self._offsets[index]
        with tensor.borrow(region) as block:
            data = as_bytes(block)
            runs = [data[position : position + length] for position in range(0, len(data), length)]
            if self._digest and length >= CHUNK_BYTES:
                for start, run in zip(starts, runs, strict=True):
                    self._digest_run(self._digest, index, start, run)
            call_each(self._output.write, [(offset + start, run) for start, run in zip(starts, runs, strict=True)])
        if len(starts) == 1:
            self._output.flush(offset + starts[0], length)
        self._progress(len(data))

    def _digest_run(self, digest: Digest, index: int, start: int, run: memoryview) -> None:
        for chunk in chunks_within(start, len(run), self._sizes[index]):
            at = chunk * CHUNK_BYTES - start
            self.digests[index][chunk] = digest(run[at : at + CHUNK_BYTES])

    def finish_digests(self) -> None:
        """Digest the chunks that no one write held whole, by reading them back."""
        unknown = [(i, chunk) for i in self._large for chunk, found in enumerate(self.digests[i]) if found == _UNKNOWN]
        if not unknown or (digest := self._digest) is None:
            return

        def finish(index: int, chunk: int) -> None:
            self.digests[index][chunk] = digest_chunk(digest, written, self._offsets[index], self._sizes[index], chunk)

        with closing(self._output.reader()) as written:
            run_tasks([partial(finish, *place) for place in unknown])
