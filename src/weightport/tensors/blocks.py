"""Cutting tensors into blocks. Memory is bounded by the blocks in flight, never by a tensor."""

from collections.abc import Iterable
from math import prod

from weightport.core.threads import MAX_THREADS, thread_count
from weightport.tensors.regions import Region, Shape, reach, row_major_strides, tiles, trailing_box
from weightport.tensors.tensor import Tensor

BLOCK_BYTES = 4 << 20
TILE_BYTES = 32 << 20  # A transposed block must be long both ways, to be read and written in long runs.
_IN_FLIGHT_BYTES = 96 << 20


def block_shape(tensor: Tensor, *others: Tensor) -> Shape:
    """The block in which a tensor, and others of its shape, are best read and written."""
    itemsize = sum(map(_widest_item, (tensor, *others)))
    most = max(1, TILE_BYTES // itemsize)
    written = trailing_box(tensor.shape, tensor.run_length)
    grains = [each.grain for each in (tensor, *others)]
    box = [min(size, max(wishes)) for size, *wishes in zip(tensor.shape, written, *grains, strict=True)]
    while prod(box) > most:
        longest = box.index(max(box))
        box[longest] = -(-box[longest] // 2)
    # Whole trailing axes make the block one run of the output, so they may grow further than the leading one.
    leading = next((axis for axis, size in enumerate(box) if size > 1), len(box))
    for axis in reversed(range(len(box))):
        budget = most if axis > leading else BLOCK_BYTES // itemsize
        box[axis] = min(tensor.shape[axis], box[axis] * max(1, budget // prod(box)))
        if box[axis] < tensor.shape[axis]:
            break
    return tuple(box)


def blocks(tensor: Tensor, *others: Tensor) -> Iterable[Region]:
    """Regions that cover a tensor, and others of its shape."""
    return tiles(tensor.shape, block_shape(tensor, *others)) if tensor.size else ()


def flat_if_in_order(tensor: Tensor) -> Tensor:
    """The tensor as one axis, if it reads well that way: its blocks then begin where checksum chunks do."""
    span = reach(tensor.grain, row_major_strides(tensor.shape, tensor.type.itemsize))
    return tensor.reshape(-1) if span <= BLOCK_BYTES // 16 else tensor


def threads_for(tensors: Iterable[Tensor], remote: bool) -> int:
    """As many threads as are of use and can each hold a block of any of these tensors."""
    large = [prod(block_shape(t)) * _widest_item(t) * _copies(t) for t in tensors if t.nbytes > BLOCK_BYTES]
    useful = MAX_THREADS if remote else thread_count()
    return max(2, min(useful, _IN_FLIGHT_BYTES // max(large, default=BLOCK_BYTES)))


def _widest_item(tensor: Tensor) -> int:
    return max([tensor.type.itemsize, *(_widest_item(source.raw) for source in tensor.inputs)])


def _copies(tensor: Tensor) -> int:
    """How many blocks are held while one is read: each change of type keeps its input."""
    return max((_copies(source) + (source.type != tensor.type) for source in tensor.inputs), default=1)
