"""One process of a JAX job. Arguments: what to do, the folder, this process's index, their number, a port."""

import os
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import weightport as wp
from weightport.engine.writing import write_file
from weightport.storage import system
from weightport.training import saving

ARRAYS = {
    "rows": np.arange(12 * 6, dtype=np.float32).reshape(12, 6),
    "tiles": np.arange(6 * 12).reshape(6, 12).astype(jax.numpy.bfloat16),
    "copies": np.arange(24, dtype=np.int32),
    "everywhere": np.arange(100, dtype=np.float32),
    "keys": np.arange(24, dtype=np.uint32).reshape(12, 2),
}


def spread(mesh, specs, scale=1):
    state = {
        name: jax.make_array_from_callback(
            array.shape,
            NamedSharding(mesh, PartitionSpec(*specs.get(name, ()))),
            (array * scale).astype(array.dtype).__getitem__,
        )
        for name, array in ARRAYS.items()
    }
    return state | {"keys": jax.random.wrap_key_data(state["keys"])}


def assert_right(state, like):
    for name, array in ARRAYS.items():
        assert state[name].dtype == like[name].dtype
        assert state[name].sharding.is_equivalent_to(like[name].sharding, like[name].ndim)
        for shard in (jax.random.key_data(state[name]) if name == "keys" else state[name]).addressable_shards:
            np.testing.assert_array_equal(shard.data, array[shard.index])


def write_once_the_draft_is_gone(layout, path):
    while path.parent.exists():
        time.sleep(0.01)
    write_file(layout, path)


def save(folder, index):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("hosts", "cores"))
    specs = {"rows": [("hosts", "cores")], "tiles": ["cores", "hosts"], "copies": ["cores"], "keys": ["hosts"]}
    state = spread(mesh, specs) | {"epoch": 3, "position": {index: 10 + index}}
    manager = wp.CheckpointManager(folder, keep=2)
    for step in (1, 2, 3):
        manager.save(step, state, config={"seed": 0}, background=step == 2)
        assert step == 2 or manager.latest() == step
    like = spread(mesh, {"rows": [None, "hosts"]}, 0) | {"epoch": 0, "position": {index: 0}}
    assert_right(restored := manager.restore(2, like=like).state, like)
    assert (restored["epoch"], restored["position"]) == (3, {index: 10 + index})

    for own in (index, np.full(3, index), {"a": 1} if index else None):
        with pytest.raises(wp.FormatError, match=r"differ between processes.*\n  seed\n"):
            manager.save(4, state | {"seed": own})
    with pytest.raises(wp.FormatError, match=r"different steps: \[4, 5\]"):
        manager.save(4 + index, state)
    with pytest.raises(wp.StorageError, match="already has step 3"):
        manager.save(3, state)
    with pytest.raises(wp.StorageError, match="one shared folder"):
        wp.CheckpointManager(folder.parent / f"private-{index}").save(1, state)
    for culprit in (0, 1):
        with pytest.raises(wp.FormatError, match="'hook' is a builtin"):
            manager.save(4, state | {"hook": print if index == culprit else None})
        with pytest.MonkeyPatch.context() as patch, pytest.raises(wp.StorageError, match="Bad file descriptor"):
            if index == culprit:
                patch.setattr(system, "write_at", lambda *_: os.write(-1, b""))
            manager.save(4, state)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(wp.StorageError, match="Bad file descriptor"):
        # Process 0 fails, and removes the draft just before the other creates its file there.
        patch.setattr(saving, "write_file", write_once_the_draft_is_gone if index else lambda *_: os.write(-1, b""))
        manager.save(4, state)
    if index == 1:
        wp.CheckpointManager(folder.parent / "alone", collective=False).save(1, {"index": index})
        system.write_at = lambda *_: os._exit(0)
    with pytest.raises(wp.StorageError, match="Process 1 died"):
        wp.CheckpointManager(folder, timeout=3).save(4, state)


def restore(folder, index):
    mesh = Mesh(np.array(jax.devices()), ("all",))
    like = spread(mesh, {"rows": [None, "all"], "tiles": ["all"], "keys": ["all"]}, 0)
    abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
    manager = wp.CheckpointManager(folder)
    assert_right(state := manager.restore(like=abstract, allow_unused="epoch").state, like)
    manager.save(4, state, background=True)
    assert_right(manager.restore(like=like).state, like)


if __name__ == "__main__":
    action, folder, index, count, port = sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[3:])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2 if count > 1 else 3)
    if count > 1:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, count, index, coordinator_bind_address=address)
    globals()[action](folder, index)
    os._exit(0)  # JAX's own exit would wait for the dead.
