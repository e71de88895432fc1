"""The processes of test_sharded.py. Each loads its slices through a recipe, and counts the bytes that it reads."""

import sys

import numpy as np

import weightport as wp
from weightport.storage import system

RECIPE = {"rules": [{"from": "{i}.kernel", "to": "{i}.weight", "ops": ["transpose"]}]}


def load_counting(path, into):
    read_at, counts = system.read_at, []
    with wp.open(path) as checkpoint:
        system.read_at = lambda *arguments: counts.append(count := read_at(*arguments)) or count
        try:
            model, _ = wp.load(checkpoint, into=into, recipe=RECIPE)
        finally:
            system.read_at = read_at
        return model, sum(counts), [checkpoint[f"{i}.kernel"].numpy().T for i in range(2)]


def assert_cannot_save_whole(model, path):
    try:
        wp.save(model, path)
    except wp.WeightportError as error:
        assert "Other processes hold parts" in str(error)
    else:
        raise AssertionError("a part was saved as the whole")


def torch_worker(path, rank, address):
    import torch
    from torch import distributed, nn
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
    from torch.distributed.tensor.placement_types import _StridedShard

    distributed.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for device in ("cpu", "meta"):
        with torch.device(device):
            model = nn.Sequential(nn.Linear(3, 8193, bias=False), nn.Linear(8193, 2, bias=False))
        model, count, expected = load_counting(path, fully_shard(model, mesh=mesh))
        mine = sum(parameter.to_local().nbytes for parameter in model.parameters())
        # The last kernel's two columns lie side by side, so that one is read whole.
        assert mine <= count <= model[0].weight.to_local().nbytes + expected[1].nbytes, (count, mine)
        assert all(
            np.array_equal(layer.weight.full_tensor().detach(), weight)
            for layer, weight in zip(model, expected, strict=True)
        )
        output = model(torch.ones(3))
        np.testing.assert_allclose(output.detach(), expected[1] @ expected[0].sum(1), rtol=1e-3)
        output.sum().backward()
    assert_cannot_save_whole(model, f"{path}.{rank}.safetensors")

    values = torch.arange(24.0).reshape(8, 3)
    for placement in (_StridedShard(0, split_factor=2), Replicate()):
        tree, _ = wp.load({"w": values}, into={"w": distribute_tensor(values * 0, mesh, [placement])})
        assert torch.equal(tree["w"].to_local(), distribute_tensor(values, mesh, [placement]).to_local())
    distributed.destroy_process_group()


def jax_worker(path, rank, address):
    import jax
    from flax import nnx
    from jax.sharding import NamedSharding, PartitionSpec

    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((2, 2), ("model", "data"))
    columns = NamedSharding(mesh, PartitionSpec(None, "model"))
    like = [{"weight": jax.ShapeDtypeStruct(shape, "float32", sharding=columns)} for shape in ((6, 4096), (5, 8192))]
    for _ in ("abstract", "concrete"):
        like, count, expected = load_counting(path, like)
        assert count == sum(weight.nbytes for weight in expected) // 2
        for layer, weight in zip(like, expected, strict=True):
            assert layer["weight"].sharding == columns
            assert all(np.array_equal(shard.data, weight[shard.index]) for shard in layer["weight"].addressable_shards)
    assert_cannot_save_whole(like, f"{path}.{rank}.safetensors")

    local = jax.sharding.Mesh(jax.local_devices(), ("model",), axis_types=jax.sharding.AxisType.Explicit)
    initializer = nnx.with_partitioning(nnx.initializers.zeros, (None, "model"))
    with jax.set_mesh(local):
        abstract = nnx.eval_shape(lambda: nnx.Linear(3, 4, use_bias=False, kernel_init=initializer, rngs=nnx.Rngs(0)))
        model, _ = wp.load({"kernel": np.arange(12.0).reshape(3, 4)}, into=abstract)
    assert [shard.data.shape for shard in model.kernel[...].addressable_shards] == [(3, 2)] * 2
    assert np.array_equal(wp.open(model)["kernel"][::2, 1:], np.arange(12.0).reshape(3, 4)[::2, 1:])


if __name__ == "__main__":
    framework, path, rank, address = sys.argv[1:]
    {"torch": torch_worker, "jax": jax_worker}[framework](path, int(rank), address)
