"""Torch tensors on a GPU. Threads read blocks into pinned buffers, so that one's read overlaps another's copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import torch

from weightport.core.dtypes import DType
from weightport.core.threads import Task
from weightport.frameworks.accelerators.staging import Staged
from weightport.frameworks.base import Device, OnDevice
from weightport.tensors import blocks, kernels, reading
from weightport.tensors.regions import Region, Shape, as_slices, extents
from weightport.tensors.tensor import Tensor


@dataclass(frozen=True)
class TorchDevice(Device):
    place: Any

    def check(self, tensors: Sequence[Tensor]) -> None:
        staged = [Staged.of(tensor) for tensor in tensors if tensor.fallible]
        casts = [item for item in staged if item.may_overflow]
        suspects = self._upload(casts, [None] * len(casts))
        reading.check([item.source for item in staged if not item.may_overflow] + [casts[i].tensor for i in suspects])

    def fill(self, tensors: Sequence[Tensor], destinations: Sequence[Any]) -> None:
        staged = [Staged.of(tensor) for tensor in tensors]
        if suspects := self._upload(staged, destinations):
            self._upload([Staged.on_host(tensors[i]) for i in suspects], [destinations[i] for i in suspects])

    def _upload(self, staged: Sequence[Staged], destinations: Sequence[Any]) -> list[int]:
        """Returns the positions of the tensors in which a cast left an infinity."""
        infinities: list[tuple[int, Any]] = []

        def send(index: int, region: Region) -> None:
            item, destination = staged[index], destinations[index]
            pinned, view = _pinned(extents(region), item.source.type, self.place)
            item.source.read(region, view)
            if destination is None:
                target = torch.empty(pinned.shape, dtype=getattr(torch, item.tensor.type.name), device=self.place)
            else:
                target = destination.permute(item.order)[as_slices(region)]
            # Given the pinned block itself, torch would cast and transpose it on the host.
            target.copy_(pinned if target.dtype == pinned.dtype and target.is_contiguous() else pinned.to(self.place))
            if item.may_overflow:
                infinities.append((index, target.isinf().any()))

        tasks: list[Task] = [
            partial(send, i, region) for i, item in enumerate(staged) for region in blocks.blocks(item.source)
        ]
        _synchronize(self.place)
        reading.run_reads(tasks, [item.source for item in staged])
        _synchronize(self.place)
        found = torch.stack([flag for _, flag in infinities]).tolist() if infinities else []
        return sorted({index for (index, _), is_found in zip(infinities, found, strict=True) if is_found})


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
        pinned, view = _pinned(out.shape, self.type, self.array.device)
        pinned.copy_(self.array[as_slices(region)])
        kernels.copy(out, view)

    def _view(self, region: Region, axes: Shape) -> Tensor:
        if any(indices.step < 0 for indices in region):
            return super()._view(region, axes)
        return TorchTensor(self.array[as_slices(region)].permute(axes), self.type)

    def _reshape(self, shape: Shape) -> Tensor:
        return TorchTensor(self.array.view(shape), self.type) if self.array.is_contiguous() else super()._reshape(shape)


def _pinned(shape: Shape, type: DType, place: Any) -> tuple[Any, np.ndarray]:
    """A block of host memory for torch and for NumPy. Torch keeps freed pinned buffers, and hands them out again."""
    size = prod(shape) * type.itemsize
    # Pinning is slow, so small blocks take a buffer of the usual size too.
    memory = torch.empty(
        max(size, blocks.BLOCK_BYTES), dtype=torch.uint8, device="cpu", pin_memory=place.type == "cuda"
    )[:size]
    return memory.view(getattr(torch, type.name)).view(shape), np.ndarray(shape, type.carrier, memory.numpy())


def _synchronize(place: Any) -> None:
    """Worker threads use the default stream, which need not be the caller's."""
    torch.accelerator.synchronize(place)
