"""Torch tensors on a GPU. Threads read blocks into pinned buffers, so that one's read overlaps another's copy."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import torch

from weightport.core.dtypes import DType
from weightport.frameworks.accelerators.staging import Staged
from weightport.frameworks.base import OnDevice
from weightport.tensors import blocks, kernels, reading, scanning
from weightport.tensors.regions import Region, Shape, as_slices, extents, tiles
from weightport.tensors.tensor import Tensor

# Each call into torch hands the GIL around, so smaller blocks or more of them in flight are slower.
_BLOCK_BYTES = 16 << 20
_LANES = 8


@dataclass(frozen=True)
class TorchDevice:
    """`scanning.check` and `reading.fill` for destinations on a GPU."""

    place: Any

    def check(self, tensors: Sequence[Tensor]) -> None:
        staged = [Staged.of(tensor) for tensor in tensors if tensor.fallible]
        casts = [item for item in staged if item.may_overflow]
        suspects = self._upload(casts, [None] * len(casts))
        scanning.check([item.source for item in staged if not item.may_overflow] + [casts[i].tensor for i in suspects])

    def fill(self, tensors: Sequence[Tensor], destinations: Sequence[Any]) -> None:
        staged = [Staged.of(tensor) for tensor in tensors]
        if suspects := self._upload(staged, destinations):
            self._upload([Staged.on_host(tensors[i]) for i in suspects], [destinations[i] for i in suspects])

    def _upload(self, staged: Sequence[Staged], destinations: Sequence[Any]) -> list[int]:
        """Returns the positions of the tensors in which a cast left an infinity."""
        infinities: list[tuple[int, Any]] = []
        lanes = threading.Semaphore(_LANES)

        def send(batch: Sequence[tuple[int, Region]]) -> None:
            with lanes:
                for index, region in batch:
                    target = self._send(staged[index], region, destinations[index])
                    if staged[index].may_overflow:
                        infinities.append((index, target.isinf().any()))

        work = [(index, region) for index, item in enumerate(staged) for region in _blocks(item.source)]
        sizes = [prod(extents(region)) * staged[index].source.type.itemsize for index, region in work]
        _synchronize(self.place)
        reading.run_reads(reading.batch_tasks(send, work, sizes), [item.source for item in staged])
        _synchronize(self.place)
        found = torch.stack([flag for _, flag in infinities]).tolist() if infinities else []
        return sorted({index for (index, _), is_found in zip(infinities, found, strict=True) if is_found})

    def _send(self, item: Staged, region: Region, destination: Any) -> Any:
        """Returns the block on the device. With no destination, that is only there to be checked."""
        # Pinning is slow, so all blocks take buffers of one size.
        pinned, view = _pinned(extents(region), item.source.type, self.place, _BLOCK_BYTES)
        item.source.read(region, view)
        if destination is None:
            return pinned.to(self.place).to(getattr(torch, item.tensor.type.name))
        target = destination.permute(item.order)[as_slices(region)]
        # Given the pinned block itself, torch would cast and transpose it on the host.
        is_plain = target.dtype == pinned.dtype and target.is_contiguous()
        return target.copy_(pinned if is_plain else pinned.to(self.place))


def _blocks(tensor: Tensor) -> Iterable[Region]:
    """The engine's blocks, grown along the innermost axis that they cut."""
    if not tensor.size:
        return ()
    box = list(blocks.block_shape(tensor))
    if cut := [axis for axis, size in enumerate(box) if size < tensor.shape[axis]]:
        box[cut[-1]] *= max(1, _BLOCK_BYTES // (prod(box) * tensor.type.itemsize))
    return tiles(tensor.shape, tuple(box))


class TorchTensor(OnDevice):
    """A tensor on a device. Its views stay there, so that the device does the transposing."""

    __slots__ = ("array",)

    def __init__(self, array: Any, type: DType) -> None:
        super().__init__(tuple(array.shape), type)
        self.array = array

    @classmethod
    def of(cls, array: Any, type: DType) -> "TorchTensor":
        _synchronize(array.device)
        return cls(array, type)

    @property
    def address(self) -> int:
        return self.array.data_ptr()

    def read(self, region: Region, out: np.ndarray) -> None:
        pinned, view = _pinned(out.shape, self.type, self.array.device, blocks.BLOCK_BYTES)
        pinned.copy_(self.array[as_slices(region)])
        kernels.copy(out, view)

    def _view(self, region: Region, axes: Shape) -> Tensor:
        if any(indices.step < 0 for indices in region):
            return super()._view(region, axes)
        return TorchTensor(self.array[as_slices(region)].permute(axes), self.type)

    def _reshape(self, shape: Shape) -> Tensor:
        return TorchTensor(self.array.view(shape), self.type) if self.array.is_contiguous() else super()._reshape(shape)


def _pinned(shape: Shape, type: DType, place: Any, at_least: int) -> tuple[Any, np.ndarray]:
    """A block of host memory for torch and for NumPy. Torch keeps freed pinned buffers, and hands them out again."""
    size = prod(shape) * type.itemsize
    memory = torch.empty(max(size, at_least), dtype=torch.uint8, device="cpu", pin_memory=place.type == "cuda")
    return memory[:size].view(getattr(torch, type.name)).view(shape), np.ndarray(shape, type.carrier, memory.numpy())


def _synchronize(place: Any) -> None:
    """Worker threads use the default stream, which need not be the caller's."""
    torch.accelerator.synchronize(place)
