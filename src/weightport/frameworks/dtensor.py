"""Which parts of a torch DTensor this process holds. Nothing here communicates."""

from itertools import pairwise, product
from typing import Any

import numpy as np
import torch

from weightport.core.errors import FormatError
from weightport.tensors.regions import Region


def pieces(array: Any) -> list[tuple[Region, tuple[Any, ...]]]:
    """Regions of the whole tensor, each with its index in the local one. Strided sharding gives several."""
    if any(placement.is_partial() for placement in array.placements):
        raise FormatError("it is a DTensor with a pending reduction. Redistribute it first.")
    if array.device_mesh.get_coordinate() is None:
        return []
    runs = [_runs(array, axis) for axis in range(array.ndim)]
    return [(tuple(held for held, _ in choice), (*(at for _, at in choice), ...)) for choice in product(*runs)]


def _runs(array: Any, axis: int) -> list[tuple[range, slice]]:
    """Shard an axis's indices as the tensor is sharded, and see which arrive here."""
    mesh = array.device_mesh
    indices = torch.arange(array.shape[axis], device="cpu").reshape([-1 if a == axis else 1 for a in range(array.ndim)])
    for mesh_axis, placement in enumerate(array.placements):
        if getattr(placement, "dim", None) == axis:
            chunks, _ = placement._split_tensor(indices, mesh.size(mesh_axis), with_padding=False)
            indices = chunks[mesh.get_coordinate()[mesh_axis]]
    held = indices.reshape(-1).numpy()
    cuts = [0, *(np.flatnonzero(np.diff(held) != 1) + 1).tolist(), held.size] if held.size else []
    return [(range(held[start], held[stop - 1] + 1), slice(start, stop)) for start, stop in pairwise(cuts)]


def around(local: Any, like: Any) -> Any:
    """A DTensor that is spread as `like` is."""
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
