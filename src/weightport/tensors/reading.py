"""Reading many tensors at once, on threads, into arrays."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np

from weightport.core.collection import collector_paused
from weightport.core.scratch import aligned_empty
from weightport.core.threads import Task, run_tasks
from weightport.tensors import blocks
from weightport.tensors.kernels import as_bytes
from weightport.tensors.regions import Shape, as_slices
from weightport.tensors.strided import Stored
from weightport.tensors.tensor import Targets, Tensor

Item = TypeVar("Item")

TINY_BYTES = 1 << 15


def read_array(tensor: Tensor) -> np.ndarray:
    """A new array with the tensor's values. A small one is read at once, without planning any tasks."""
    raw = tensor.raw
    if not 0 < raw.nbytes <= TINY_BYTES:
        return read_arrays([tensor])[0]
    array = np.empty(raw.shape, raw.type.carrier)
    raw.read_many([(raw, as_bytes(array))])
    _confirm(stored_sources([raw]))
    return array if raw.type.is_native else array.view(raw.dtype)


@collector_paused()
def read_arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """New arrays with the tensors' values. Tiny ones share a buffer with their neighbours."""
    raws = [tensor.raw for tensor in tensors]
    arrays, tiny, others, carriers = [], [], [], []
    room = memoryview(b"")
    for raw in raws:
        if (size := raw.nbytes) > TINY_BYTES or not size:
            others.append(raw)
            carriers.append(aligned_empty(raw.shape, raw.type.carrier))
            arrays.append(carriers[-1].view(raw.type.numpy))
            continue
        if size > len(room):
            room = aligned_empty((2 * TINY_BYTES,), np.dtype(np.uint8)).data
        buffer, room = room[:size], room[size + -size % 16 :]
        tiny.append((raw, buffer))
        arrays.append(np.ndarray(raw.shape, raw.type.numpy, buffer))
    run_reads(_filling_tasks(others, carriers, tiny), raws)
    return arrays


@collector_paused()
def fill(tensors: Sequence[Tensor], arrays: Sequence[np.ndarray]) -> None:
    """Read each tensor into its array, which has the tensor's shape and `type.carrier`."""
    run_reads(_filling_tasks(tensors, arrays, []), tensors)


def _filling_tasks(
    tensors: Sequence[Tensor], arrays: Sequence[np.ndarray], small: list[tuple[Tensor, memoryview]]
) -> list[Task]:
    """Tasks that fill the arrays, and the buffers that are in `small` already."""
    tasks: list[Task] = []
    for tensor, array in zip(tensors, arrays, strict=True):
        if array.shape != tensor.shape or array.dtype != tensor.type.carrier:
            raise ValueError(f"Cannot read {tensor} into {array.dtype} {list(array.shape)}.")
        if array.nbytes > blocks.BLOCK_BYTES or not array.flags.c_contiguous:
            tasks += [partial(tensor.read, region, array[as_slices(region)]) for region in blocks.blocks(tensor)]
        elif array.size:
            small.append((tensor, as_bytes(array)))
    return tasks + batch_tasks(read_whole, small, [len(buffer) for _, buffer in small])


def run_reads(
    tasks: Sequence[Task], tensors: Sequence[Tensor], block_shape: Callable[[Tensor], Shape] = blocks.block_shape
) -> None:
    """Run tasks that read from `tensors`, then make sure that what they read can be trusted."""
    sources = stored_sources(tensors)
    remote = any(file.is_remote for file in {source.file for source in sources})
    run_tasks(tasks, blocks.threads_for(tensors, remote, block_shape) if len(tasks) > 1 else None)
    _confirm(sources)


def _confirm(sources: Sequence[Stored]) -> None:
    """Finish the checksums that were begun, and see that no file has changed."""
    checksums = {source.checksum for source in sources}
    if remaining := [task for checksum in checksums if checksum for task in checksum.remaining()]:
        run_tasks(remaining)
    for file in {source.file for source in sources}:
        file.check_unchanged()


def stored_sources(tensors: Iterable[Tensor]) -> list[Stored]:
    """The windows on files from which these tensors are made."""
    sources = []
    for tensor in tensors:
        if isinstance(tensor, Stored):
            sources.append(tensor)
        elif inputs := tensor.inputs:
            sources += stored_sources(inputs)
    return sources


def batch_tasks(run: Callable[[Sequence[Item]], object], items: Sequence[Item], sizes: Sequence[int]) -> list[Task]:
    """Tasks that each `run` as many consecutive items as fill about a block."""
    tasks: list[Task] = []
    ends = list(accumulate(sizes, initial=0))
    first = 0
    while first < len(items):
        stop = max(first + 1, bisect_right(ends, ends[first] + blocks.BLOCK_BYTES) - 1)
        tasks.append(partial(run, items[first:stop]))
        first = stop
    return tasks


def read_whole(targets: Targets) -> None:
    """Read small tensors into buffers of bytes."""
    by_class: defaultdict[type[Tensor], list[tuple[Tensor, memoryview]]] = defaultdict(list)
    for target in targets:
        if target[1]:
            by_class[type(target[0])].append(target)
    for kind, group in by_class.items():
        kind.read_many(group)
