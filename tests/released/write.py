"""Writes a small file of every stored format. At a release: `python -m tests.released.write tests/released/X.Y.Z`."""

import os
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightport as wp
from tests.released import contents


def write_checkpoints():
    for suffix in ("safetensors", "npz", "pt"):
        wp.save(contents.rich_tree(), f"rich.{suffix}", metadata=contents.METADATA)
        wp.save(contents.flat(), f"flat.{suffix}", metadata=contents.LONG_METADATA)
    for suffix in ("msgpack", "bpk", "mpk"):
        wp.save(contents.tree(), f"tree.{suffix}", metadata=contents.METADATA)
    wp.save(contents.nested(), "nested.safetensors", metadata=contents.METADATA)
    wp.save(contents.rich_tree(), "sharded", max_shard_size=70, metadata=contents.METADATA)


def write_recipes():
    wp.Recipe.from_text(contents.RECIPE).save("by-hand.yaml")
    wp.Recipe.open("by-hand.yaml").inverse().save("inverse.yaml")
    for suffix in ("safetensors", "npz"):
        wp.convert(contents.recipe_source(), f"converted.{suffix}", recipe="by-hand.yaml", params={"heads": 2})
    for name, config in contents.BUILT_IN.items():
        wp.convert(contents.built_in_source(name), f"{name}.safetensors", recipe=name, config=config)
    runs = {"run_reference": contents.run_torch, "run": contents.run_mlx}
    wp.port(contents.torch_model(), into=contents.mlx_model(seed=9), **runs).recipe.save("verified.yaml")
    source = {"a": contents.ramp(3), "b": contents.wave(3), "c": contents.ramp(2, 5)}
    wp.infer(source, into={"x": source["a"] * 0, "y": source["a"] * 0, "c": source["c"] * 0}).save("guessed.yaml")


def write_traces():
    wp.trace(contents.torch_model(), contents.run_torch).save("torch.trace")
    wp.trace(contents.mlx_model(), contents.run_mlx).save("mlx.trace")
    wp.trace(contents.mlx_model(eps=0.1), contents.run_mlx).save("wrong-epsilon.trace")


def write_steps():
    for step, loss in ((1, 0.25), (2, float("nan"))):
        metrics = {"loss": loss, "accuracy": None}
        wp.CheckpointManager("jax-run").save(step, contents.jax_state(step), config=contents.CONFIG, metrics=metrics)
    wp.CheckpointManager("torch-run").save(2, contents.torch_state(2) | {"generators": contents.generators(2)})
    wp.CheckpointManager("mlx-run").save(2, contents.mlx_state(2))
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.spawn(write_sharded_step, (meeting, Path.cwd()), nprocs=2)


def write_sharded_step(rank, meeting, folder):
    torch.distributed.init_process_group("gloo", f"file://{meeting}/store", rank=rank, world_size=2)
    state = contents.torch_state(2, lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))
    wp.CheckpointManager(folder / "fsdp-run").save(2, state | {"position": {rank: 10 + rank}})
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    write_checkpoints()
    write_recipes()
    write_traces()
    write_steps()
