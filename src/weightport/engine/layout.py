"""What a format tells the engine about the file to write."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from weightport.storage.checksums import Digest
from weightport.tensors.tensor import Tensor


@dataclass(frozen=True)
class Layout:
    """A file of `size` bytes with each tensor's row-major, little-endian bytes at its offset. Offsets ascend.

    `frame` gives the other bytes as (offset, data) once the tensors are written; what it leaves out is zero. It is
    passed, for each tensor, the `digest` of each of its chunks (nothing, without a `digest`).
    """

    size: int
    tensors: Sequence[Tensor]
    offsets: Sequence[int]
    frame: Callable[[Sequence[Sequence[int]]], Iterable[tuple[int, bytes]]]
    digest: Digest | None = None
