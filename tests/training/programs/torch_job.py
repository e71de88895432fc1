"""One process of a torch job. Arguments: what to do, the folder, this process's index, their number, a port."""

import os
import sys
from pathlib import Path

import pytest
import torch

import weightport as wp
from weightport.storage import system


def make(seed, is_sharded):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 2))
    if is_sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}


def trained(state, seed=0):
    state["optimizer"].zero_grad()
    state["model"](torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))).square().sum().backward()
    state["optimizer"].step()
    return state


def whole(state):
    """Every parameter and moment, gathered by torch itself."""
    parameters = list(state["model"].parameters())
    tensors = parameters + [moment for each in parameters for moment in state["optimizer"].state[each].values()]
    return [(tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone() for tensor in tensors]


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def save(folder, index):
    state = trained(make(0, is_sharded=True), seed=index)
    expected, manager = whole(state), wp.CheckpointManager(folder)
    manager.save(1, state | {"noise": {index: torch.Generator().manual_seed(index)}}, background=True)
    trained(state)
    fresh = manager.restore(like=make(1, is_sharded=True) | {"noise": {index: torch.Generator()}}).state
    assert fresh["noise"][index].initial_seed() == index
    assert_equal(whole(trained(fresh)), whole(state))
    frozen = torch.nn.Linear(1, 1).requires_grad_(False)
    frozen.weight.fill_(index)
    with pytest.raises(wp.FormatError, match=r"differ between processes.*\n  frozen.weight\n"):
        manager.save(2, {"frozen": frozen})
    if index == 0:
        torch.save(expected, folder.parent / "expected.pt")
    if index == 1:
        system.write_at = lambda *_: os._exit(0)
    with pytest.raises(wp.StorageError, match=r"Process \d died"):
        wp.CheckpointManager(folder, timeout=3).save(2, state)


def restore(folder, index):
    state = wp.CheckpointManager(folder).restore(like=make(1, torch.distributed.is_initialized())).state
    assert_equal(whole(state), torch.load(folder.parent / "expected.pt"))
    trained(state)


if __name__ == "__main__":
    action, folder, index, count, port = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=index, world_size=count)
    globals()[action](folder, index)
    os._exit(0)  # torch's own exit may wait for the dead.
