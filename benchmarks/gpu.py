"""Loading a 1.3 GB decoder onto a GPU and saving it from there, beside safetensors with device="cuda".

Our saves write checksums and wait for the disk, in both columns; the peers' do neither.
"""

import os
from collections.abc import Iterator

import weightport as wp
from benchmarks import load


def save_job(title, model, peer_save, files: load.Files) -> load.Job:
    destination = files.plain.with_name("saved.safetensors")

    def ours(_):
        wp.save(model, destination)
        return destination

    def peer():
        peer_save(destination)
        return destination

    return load.Job(title, ours, {"safetensors": peer})


def gpu_jobs(files: load.Files) -> Iterator[load.Job]:
    import jax
    import safetensors.flax
    import safetensors.torch
    import torch

    yield from load.torch_jobs(files, "cuda")
    tensors = safetensors.torch.load_file(files.plain, "cuda")
    yield save_job("torch, saving", tensors, lambda path: safetensors.torch.save_file(tensors, path), files)
    yield from load.jax_jobs(files)
    arrays = safetensors.flax.load_file(files.plain)
    # JAX keeps the host copy that the peer asks for, which would make its later runs free.
    fresh = jax.jit(lambda tree: jax.tree.map(jax.numpy.copy, tree))
    yield save_job("JAX, saving", arrays, lambda path: safetensors.flax.save_file(fresh(arrays), path), files)
    print(f"\nOn one {torch.cuda.get_device_name()}, with {os.cpu_count()} CPU cores.")


if __name__ == "__main__":
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Torch needs room too.
    load.main(__doc__, gpu_jobs, runs=5)
