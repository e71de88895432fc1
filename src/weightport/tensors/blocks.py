"""Cutting tensors into blocks. Memory is bounded by the blocks in flight, never by a tensor."""

from collections.abc import Callable, Iterable, Sequence
from math import prod

from weightport.core.threads import MAX_THREADS, thread_count
from weightport.tensors.regions import Region, Shape, reach, row_major_strides, tiles, trailing_box, whole
from weightport.tensors.tensor import Tensor

BLOCK_BYTES = 4 << 20
TILE_BYTES = 32 << 20  # A transposed block must be long both ways, to be read and written in long runs.
_MEMORY_RUN = 256
_SHORTER_READS = 4
_IN_FLIGHT_BYTES = 96 << 20


def block_shape(tensor: Tensor, *others: Tensor) -> Shape:
    """The block in which a tensor, and others of its shape, are best read into memory."""
    box = _least_box(tensor, *others, run=_MEMORY_RUN)
    wanted = BLOCK_BYTES // sum(map(_widest_item, (tensor, *others)))
    grain = tensor.grain
    # Grow first along the axes that the source runs along, to read it in long stretches.
    for axis in sorted(range(len(box)), key=lambda axis: (grain[axis] == 1, -axis)):
        box[axis] = min(tensor.shape[axis], box[axis] * max(1, wanted // prod(box)))
    return tuple(box)


def file_block_shape(tensor: Tensor) -> Shape:
    """The block in which a tensor is best written to a file: where possible, one unbroken stretch of it."""
    box = _least_box(tensor, run=tensor.run_length)
    wanted, most = (max(1, size // _widest_item(tensor)) for size in (BLOCK_BYTES, TILE_BYTES))
    leading = next((axis for axis, size in enumerate(box) if size > 1), len(box) - 1)
    row = tensor.shape[leading + 1 :]
    if box and tensor.rereads_cheaply:
        # Scattered writes cost far more than scattered reads, so whole rows are worth shorter reads and a second tile.
        rows = max(most // prod(row), box[leading] // _SHORTER_READS, 1)
        if rows < box[leading] and rows * prod(row) <= most * max(1, 2 // _copies(tensor)):
            return (*box[:leading], rows, *row)
    for axis in reversed(range(len(box))):
        budget = most if axis > leading else wanted
        if prod(box) // box[axis] * tensor.shape[axis] > budget:
            box[axis] *= max(1, budget // prod(box))
            break
        box[axis] = tensor.shape[axis]
    return tuple(box)


def _least_box(*tensors: Tensor, run: int) -> list[int]:
    """The smallest block that holds each tensor's grain and `run` consecutive elements, if a tile can."""
    shape = tensors[0].shape
    wishes = (trailing_box(shape, run), *(tensor.grain for tensor in tensors))
    box = [min(size, max(sizes)) for size, *sizes in zip(shape, *wishes, strict=True)]
    while prod(box) > max(1, TILE_BYTES // sum(map(_widest_item, tensors))):
        longest = box.index(max(box))
        box[longest] = -(-box[longest] // 2)
    return box


def blocks(tensor: Tensor, *others: Tensor) -> Iterable[Region]:
    """Regions that cover a tensor, and others of its shape."""
    if tensor.nbytes <= BLOCK_BYTES // 16:
        return [whole(tensor.shape)] if tensor.size else []
    return tiles(tensor.shape, block_shape(tensor, *others))


def flat_if_in_order(tensor: Tensor) -> Tensor:
    """The tensor as one axis, if it reads well that way: its blocks then begin where checksum chunks do."""
    span = reach(tensor.grain, row_major_strides(tensor.shape, tensor.type.itemsize))
    return tensor.reshape(-1) if span <= BLOCK_BYTES // 16 else tensor


def threads_for(tensors: Sequence[Tensor], remote: bool, shape_of: Callable[[Tensor], Shape]) -> int:
    """As many threads as are of use and can each hold a block of any of these tensors."""
    sizes = [tensor.nbytes for tensor in tensors]
    if sum(sizes) <= BLOCK_BYTES and not remote:
        return 1
    pairs = zip(tensors, sizes, strict=True)
    large = [prod(shape_of(t)) * _widest_item(t) * _copies(t) for t, size in pairs if size > BLOCK_BYTES]
    useful = MAX_THREADS if remote else thread_count()
    return max(2, min(useful, _IN_FLIGHT_BYTES // max(large, default=BLOCK_BYTES)))


def _widest_item(tensor: Tensor) -> int:
    return max([tensor.type.itemsize, *(_widest_item(source.raw) for source in tensor.inputs)])


def _copies(tensor: Tensor) -> int:
    """How many blocks are held while one is read: each change of type keeps its input."""
    return max((_copies(source) + (source.type != tensor.type) for source in tensor.inputs), default=1)
