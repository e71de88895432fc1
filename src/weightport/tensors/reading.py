"""Reading many tensors at once, on threads: into arrays, or past a visitor."""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import TypeVar

import numpy as np

from weightport.core.collection import collector_paused
from weightport.core.scratch import aligned_empty
from weightport.core.threads import Task, run_tasks
from weightport.tensors import blocks
from weightport.tensors.kernels import as_bytes
from weightport.tensors.regions import Region, Shape, as_slices, whole
from weightport.tensors.strided import Stored
from weightport.tensors.tensor import Targets, Tensor

Item = TypeVar("Item")

_TINY_BYTES = 1 << 15
# Threads that all visit tiny tensors would only pass the GIL around, at every NumPy call.
_tiny_turn = threading.RLock()


def read_array(tensor: Tensor) -> np.ndarray:
    """A new array with the tensor's values. A small one is read at once, without planning any tasks."""
    raw = tensor.raw
    if not 0 < raw.nbytes <= _TINY_BYTES:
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
        if (size := raw.nbytes) > _TINY_BYTES or not size:
            others.append(raw)
            carriers.append(aligned_empty(raw.shape, raw.type.carrier))
            arrays.append(carriers[-1].view(raw.type.numpy))
            continue
        if size > len(room):
            room = aligned_empty((2 * _TINY_BYTES,), np.dtype(np.uint8)).data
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


@collector_paused()
def scan(tensors: Sequence[Tensor], visit: Callable[..., object], *beside: Sequence[Tensor]) -> None:
    """Call `visit(position in tensors, region, values)` for every block, from several threads.

    Each list `beside` has tensors of the same shapes, whose values in that region are passed as well.
    """
    sides = (tensors, *beside)

    def visit_block(index: int, region: Region) -> None:
        with ExitStack() as held:
            visit(index, region, *(held.enter_context(side[index].borrow(region)) for side in sides))

    def visit_batch(indices: Sequence[int]) -> None:
        with _tiny_turn:
            batch = [side[index] for side in sides for index in indices]
            arrays = [np.empty(tensor.shape, tensor.type.carrier) for tensor in batch]
            read_whole(list(zip(batch, map(as_bytes, arrays), strict=True)))
            for position, index in enumerate(indices):
                visit(index, whole(arrays[position].shape), *arrays[position :: len(indices)])

    sizes = [tensor.nbytes for tensor in tensors]
    tiny = [index for index, size in enumerate(sizes) if 0 < size <= _TINY_BYTES]
    tasks = batch_tasks(visit_batch, tiny, [sizes[index] for index in tiny])
    for index, size in enumerate(sizes):
        if size > _TINY_BYTES:
            tasks += [partial(visit_block, index, region) for region in blocks.blocks(*(side[index] for side in sides))]
    run_reads(tasks, [tensor for side in sides for tensor in side])


def check(tensors: Iterable[Tensor]) -> None:
    """Raise now whatever the values would raise later: a checksum mismatch, an overflow."""
    scan([tensor.raw for tensor in tensors if tensor.fallible], lambda *_: None)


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
