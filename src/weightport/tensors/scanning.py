"""Looking at every value of many tensors without keeping any."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from weightport.core.collection import collector_paused
from weightport.core.dtypes import DType
from weightport.core.threads import Task
from weightport.tensors import blocks, kernels, reading
from weightport.tensors.regions import Region
from weightport.tensors.tensor import Tensor

Row = tuple[Tensor, ...]
Types = tuple[DType, ...]


@collector_paused()
def scan(rows: Sequence[Row], is_suspect: Callable[..., bool], visit: Callable[..., object]) -> None:
    """Read each row's tensors, which have one shape, side by side and a block at a time, on several threads.

    `visit(position in rows, *values)` is called for the blocks where `is_suspect(types, *values)`, and may be for
    others. The values are flat. Tiny tensors are first tested many at once, end to end.
    """

    def look_at_block(index: int, types: Types, region: Region) -> None:
        with ExitStack() as held:
            values = [held.enter_context(tensor.borrow(region)).reshape(-1) for tensor in rows[index]]
            if is_suspect(types, *values):
                visit(index, *values)

    def look_at_batch(types: Types, indices: Sequence[int]) -> None:
        counts = [rows[index][0].size for index in indices]
        values = [np.empty(sum(counts), type.carrier) for type in types]
        for side, joined in zip(zip(*(rows[index] for index in indices), strict=True), values, strict=True):
            reading.read_whole(list(zip(side, kernels.parts(joined, counts), strict=True)))
        if is_suspect(types, *values):
            for index, (start, stop) in zip(indices, pairwise(accumulate(counts, initial=0)), strict=True):
                visit(index, *(joined[start:stop] for joined in values))

    tasks: list[Task] = []
    tiny: defaultdict[Types, dict[int, int]] = defaultdict(dict)
    for index, row in enumerate(rows):
        types = tuple([tensor.type for tensor in row])
        if (size := row[0].nbytes) > reading.TINY_BYTES:
            tasks += [partial(look_at_block, index, types, region) for region in blocks.blocks(*row)]
        elif size:
            tiny[types][index] = size
    for types, sizes in tiny.items():
        tasks += reading.batch_tasks(partial(look_at_batch, types), list(sizes), list(sizes.values()))
    reading.run_reads(tasks, [tensor for row in rows for tensor in row])


def check(tensors: Iterable[Tensor]) -> None:
    """Raise now whatever the values would raise later: a checksum mismatch, an overflow."""
    scan([(tensor.raw,) for tensor in tensors if tensor.fallible], lambda *_: False, lambda *_: None)


def differ(types: Types, a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two blocks differ in their type or their bytes."""
    word = np.uint8 if a.nbytes % 8 else np.uint64
    return types[0] != types[1] or not np.array_equal(a.view(word), b.view(word))
