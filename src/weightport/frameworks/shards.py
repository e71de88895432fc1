"""Arrays that are spread over devices or processes."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.tensors.regions import Region, Shape, extents
from weightport.tensors.tensor import Tensor


@dataclass(frozen=True)
class Shard:
    """A region of an array, held by this process."""

    region: Region
    tensor: Tensor


class Sharded(Tensor):
    """The whole array, read from the shards that this process holds."""

    __slots__ = ("_distinct", "shards")

    def __init__(self, shards: Sequence[Shard], shape: Shape, type: DType) -> None:
        super().__init__(shape, type)
        self.shards = shards
        self._distinct = {shard.region: shard.tensor for shard in shards}

    @property
    def inputs(self) -> Sequence[Tensor]:
        return list(self._distinct.values())

    @property
    def is_whole(self) -> bool:
        return sum(tensor.size for tensor in self.inputs) == self.size

    @property
    def fallible(self) -> bool:
        return not self.is_whole

    def read(self, region: Region, out: np.ndarray) -> None:
        found = 0
        for held, tensor in self._distinct.items():
            axes = list(zip(region, held, strict=True))
            window = [slice(bisect_left(wanted, own.start), bisect_left(wanted, own.stop)) for wanted, own in axes]
            within = tuple(_shifted(wanted[part], -own.start) for (wanted, own), part in zip(axes, window, strict=True))
            if count := prod(extents(within)):
                tensor.read(within, out[tuple(window)] if window else out)
                found += count
        if found < out.size:
            raise FormatError(
                f"Other processes hold parts of a sharded array of shape {list(self.shape)}. "
                "Gather it first, or save it with a CheckpointManager, to which each process writes its own shards."
            )


def _shifted(indices: range, offset: int) -> range:
    return range(indices.start + offset, indices.stop + offset, indices.step)
