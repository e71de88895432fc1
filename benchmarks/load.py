"""Loading and saving live models on the CPU, beside each framework's fastest own way.

First a 1.3 GB decoder, then stacks of linear layers: a small one, a large one, and one of very many tiny layers.
Timed inside one process, from a warm cache until the values are in the model's own memory. (A memory map that is
handed to the model has read nothing yet, so it is no contender.)
"""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import weightport as wp
from benchmarks import harness
from benchmarks.stacks import STACKS, Size, Stack
from benchmarks.weights import Shapes, decoder_shapes, random_weights

BACKENDS = ("mmap", "pread")
TRANSPOSE = {"rules": [{"from": "{name...}", "when": {"ndim": 2}, "ops": ["transpose"]}], "otherwise": "keep"}
SIZES = (Size("1 MB", 4, 4, 128), Size("270 MB", 4, 4, 2048), Size("20,000 tiny", 100, 100, 4))
KERAS_TINY = Size("1,000 tiny", 10, 50, 4)  # Keras takes a minute to build, save and load 20,000.


@dataclass(frozen=True)
class Files:
    shapes: Shapes
    plain: Path
    checksummed: Path

    @classmethod
    def write(cls, folder: Path, layers: int) -> "Files":
        files = cls(decoder_shapes(layers), folder / "plain.safetensors", folder / "checksummed.safetensors")
        save_file(random_weights(files.shapes), files.plain, {"format": "pt"})
        wp.convert(files.plain, files.checksummed)
        return files

    @property
    def transposed_shapes(self) -> Shapes:
        return {name: shape[::-1] for name, shape in self.shapes.items()}


@dataclass(frozen=True)
class Job:
    """Each contender returns a model, a tree or a path. `ours(path)` runs on both files."""

    title: str
    ours: Callable[[Path], object]
    peers: Mapping[str, Callable[[], object]]


def torch_model(shapes: Shapes, dtype: str, device: str):
    import torch

    root = torch.nn.Module()
    for name, shape in shapes.items():
        *path, leaf = name.split(".")
        module = root
        for key in path:
            module = module._modules.setdefault(key, torch.nn.Module())
        setattr(module, leaf, torch.nn.Parameter(torch.zeros(shape, dtype=getattr(torch, dtype), device=device)))
    return root


def torch_jobs(files: Files, device: str) -> Iterator[Job]:
    import torch
    from safetensors.torch import load_file

    def finished(model):
        if device != "cpu":
            torch.accelerator.synchronize()
        return model

    def job(title, build, *, backends=BACKENDS, recipe=None, change=lambda tensor: tensor, assign=False):
        def peer(backend):
            model, tensors = build(), load_file(files.plain, device, backend=backend)
            model.load_state_dict({name: change(tensor) for name, tensor in tensors.items()}, assign=assign)
            return finished(model)

        def ours(path):
            return finished(wp.load(path, into=build(), recipe=recipe, device=device)[0])

        return Job(title, ours, {f"safetensors ({backend})": partial(peer, backend) for backend in backends})

    model = torch_model(files.shapes, "bfloat16", device)
    yield job("torch, in place", lambda: model)
    model = None
    abstract = partial(torch_model, files.shapes, "bfloat16", "meta")
    yield job("torch, from meta", abstract, backends=BACKENDS[device == "cpu" :], assign=True)
    yield job(
        "torch, from meta, transposed, as float16",
        partial(torch_model, files.transposed_shapes, "float16", "meta"),
        recipe=wp.Recipe.from_data(TRANSPOSE),
        change=lambda tensor: tensor.t().to(torch.float16, memory_format=torch.contiguous_format),
        assign=True,
    )


def jax_jobs(files: Files) -> Iterator[Job]:
    import jax
    from safetensors.flax import load_file

    def job(title, shapes, dtype, recipe=None, change=lambda array: array):
        like = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}

        def peer(backend):
            return jax.block_until_ready(jax.tree.map(change, load_file(files.plain, backend=backend)))

        def ours(path):
            return jax.block_until_ready(wp.load(path, into=like, recipe=recipe)[0])

        return Job(title, ours, {f"safetensors.flax ({backend})": partial(peer, backend) for backend in BACKENDS})

    yield job("JAX", files.shapes, "bfloat16")
    if jax.default_backend() != "cpu":
        recipe, change = wp.Recipe.from_data(TRANSPOSE), jax.jit(lambda array: array.T.astype("float16"))
        yield job("JAX, transposed, as float16", files.transposed_shapes, "float16", recipe, change)


def mlx_jobs(files: Files) -> Iterator[Job]:
    import mlx.core as mx
    from mlx import nn
    from mlx.utils import tree_unflatten

    def build():
        model = nn.Module()
        model.model = tree_unflatten([(name, mx.zeros(shape, mx.bfloat16)) for name, shape in files.shapes.items()])[
            "model"
        ]
        return model

    def peer():
        model = build().load_weights(str(files.plain))
        mx.eval(model.parameters())
        return model

    limit = mx.set_cache_limit(0)  # Otherwise a run would get the last one's pages, which a first load never does.
    yield Job("MLX", lambda path: wp.load(path, into=build())[0], {"load_weights": peer})
    mx.set_cache_limit(limit)


def run(job: Job, files: Files, runs: int) -> None:
    ours = {"plain": partial(job.ours, files.plain), "checksummed": partial(job.ours, files.checksummed)}
    expected = fingerprint(next(iter(job.peers.values()))(), spoil=True)
    assert fingerprint(ours["checksummed"]()) == expected, f"{job.title}: the results differ"
    kept = []  # Freeing a result is no part of loading it.
    contenders = {name: lambda call=call: kept.append(call()) for name, call in {**job.peers, **ours}.items()}
    times = harness.race_calls(contenders, runs, before=lambda _: kept.clear())
    peer = min(job.peers, key=times.get)
    cells = (f"{times[name]:.3f} s ({times[peer] / times[name]:.2f}x)" for name in ours)
    harness.print_row(job.title, f"{peer}: {times[peer]:.3f} s", *cells)


def fingerprint(result: object, spoil: bool = False) -> dict[str, int]:
    """Hashes of every tensor. With `spoil`, a torch model is then zeroed, because the next load may reuse it."""
    from xxhash import xxh3_64_intdigest

    hashes = {name: xxh3_64_intdigest(tensor.numpy().view(np.uint8)) for name, tensor in wp.open(result).items()}
    for tensor in result.state_dict().values() if spoil and hasattr(result, "state_dict") else ():
        tensor.zero_()
    return hashes


def run_stack(title: str, stack: Stack, folder: Path, runs: int) -> None:
    """Our save waits for the disk, so the peer's is followed by a sync. Ours also writes and verifies checksums."""
    ours, theirs = folder / "stack.safetensors", folder / f"peer{stack.suffix}"

    def save_theirs() -> None:
        stack.save(theirs)
        with theirs.open("rb") as file:
            os.fsync(file.fileno())

    saves = harness.race_calls({"peer": save_theirs, "ours": partial(wp.save, stack.model, ours)}, runs)
    for path in (ours, theirs):
        path.read_bytes()  # Warms the cache.
    loads = {
        "peer": lambda: stack.wait(stack.load(theirs)),
        "ours": lambda: stack.wait(wp.load(ours, into=stack.model)[0]),
    }
    results = (harness.race_calls(loads, runs), saves)
    cells = (f"{1e3 * t['peer']:,.1f} ms, {1e3 * t['ours']:,.1f} ms ({t['peer'] / t['ours']:.2f}x)" for t in results)
    harness.print_row(title, stack.peer, *cells)


def run_stacks(folder: Path, runs: int) -> None:
    print()
    harness.print_header("model", "peer", "load: peer, weightport", "save: peer, weightport")
    for framework, build in STACKS.items():
        for size in (*SIZES[:2], KERAS_TINY) if framework == "Keras" else SIZES:
            run_stack(f"{framework}, {size.title}", build(size), folder, 5 * runs if size is SIZES[0] else runs)


def main(description: str, jobs: Callable[[Files], Iterator[Job]], runs: int, *, stacks: bool = False) -> None:
    parser = harness.arguments(description, runs)
    parser.add_argument("--layers", type=int, default=12)
    options = parser.parse_args()
    with harness.workspace(options.folder) as folder:
        files = Files.write(folder, options.layers)
        harness.print_header("job", "fastest peer", "weightport, same file", "weightport, verifying checksums")
        for job in jobs(files):
            run(job, files, options.runs)
        if stacks:
            run_stacks(folder, options.runs)


def cpu_jobs(files: Files) -> Iterator[Job]:
    yield from torch_jobs(files, "cpu")
    yield from jax_jobs(files)
    yield from mlx_jobs(files)


if __name__ == "__main__":
    main(__doc__, cpu_jobs, runs=2, stacks=True)
