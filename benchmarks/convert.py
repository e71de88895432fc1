"""`weightport convert` beside the scripts that people write with torch and MLX, as whole processes.

We verify and write checksums and sync the output; the peers do neither. `dd conv=fsync` is the disk's limit.
"""

import os
from dataclasses import dataclass
from pathlib import Path

import weightport as wp
from benchmarks import harness
from benchmarks.weights import Shapes, decoder_shapes, random_weights

RECIPES = {
    "transpose": """
rules:
  - {from: "model.{name...}.weight", when: {ndim: 2}, to: "{name...}.kernel", ops: [transpose]}
otherwise: keep
""",
    "conv": """
rules:
  - {from: "{name...}", to: "{name...}", ops: [rearrange: o i h w -> o h w i]}
""",
}

_RENAMED = 'name.removeprefix("model.").removesuffix("weight") + "kernel"'
TORCH = f"""
import sys, torch
from safetensors.torch import load_file, save_file
source, target, job, dtype = sys.argv[1:]
weights = torch.load(source, mmap=True, weights_only=True) if source.endswith(".pt") else load_file(source)
if job == "transpose":
    weights = dict(({_RENAMED}, w.T.contiguous()) if w.ndim == 2 else (name, w) for name, w in weights.items())
if job == "conv":
    weights = {{name: w.permute(0, 2, 3, 1).contiguous() for name, w in weights.items()}}
if dtype:
    weights = {{name: w.to(getattr(torch, dtype)) for name, w in weights.items()}}
save_file(weights, target)
"""
MLX = f"""
import sys, mlx.core as mx
source, target, job, dtype = sys.argv[1:]
weights = mx.load(source)
if job == "transpose":
    weights = dict(({_RENAMED}, w.T) if w.ndim == 2 else (name, w) for name, w in weights.items())
if job == "conv":
    weights = {{name: w.transpose(0, 2, 3, 1) for name, w in weights.items()}}
if dtype:
    weights = {{name: w.astype(getattr(mx, dtype)) for name, w in weights.items()}}
mx.save_safetensors(target, weights)
"""


@dataclass(frozen=True)
class Job:
    title: str
    input: str
    shapes: Shapes
    recipe: str = ""
    dtype: str = ""
    stored_dtype: str = "bfloat16"
    suffix: str = ".safetensors"
    cold: bool = False
    peers: tuple[str, ...] = ("torch", "MLX")


DECODER = decoder_shapes()
TINY = {f"model.layers.{i // 100}.experts.{i % 100}.weight": (8, 16) for i in range(100_000)}
WIDE = decoder_shapes(3, 4096, 14336, 1000)
KERNELS = {f"conv{i}": (512, 512, 3, 3) for i in range(280)}
SMALL_KERNELS = {f"conv{i}": (64, 64, 3, 3) for i in range(10_000)}
JOBS = {
    "transpose": Job("rename and transpose", "1.4 GB", DECODER, "transpose"),
    "cast": Job("cast to float16", "1.4 GB", DECODER, dtype="float16"),
    "torch": Job("torch file to safetensors", "1.4 GB", DECODER, suffix=".pt", peers=("torch",)),
    "cold": Job("transpose", "1.4 GB, cold cache", DECODER, "transpose", cold=True),
    "small": Job("transpose", "1 MB", decoder_shapes(2, 128, 352, 1000), "transpose"),
    "tiny": Job("copy", "100,000 tiny", TINY),
    "tiny-transpose": Job("transpose", "100,000 tiny", TINY, "transpose"),
    "tiny-cast": Job("cast to float16", "100,000 tiny", TINY, dtype="float16"),
    "primes": Job("transpose", "1.4 GB, prime sizes", decoder_shapes(12, 2039, 5623, 32003), "transpose"),
    "wide": Job("transpose", "1.5 GB, width 4096", WIDE, "transpose"),
    "conv": Job("to channels last", "280 kernels, 512 x 512 x 3 x 3", KERNELS, "conv"),
    "small-conv": Job("to channels last", "10,000 kernels, 64 x 64 x 3 x 3", SMALL_KERNELS, "conv"),
    "float32": Job("cast to bfloat16", "1.5 GB, float32", decoder_shapes(6), "", "bfloat16", "float32"),
    "half": Job("cast to float16", "1.5 GB, float32", decoder_shapes(6), "", "float16", "float32"),
    "float8": Job(
        "transpose", "1.3 GB, float8", decoder_shapes(24), "transpose", "", "float8_e4m3fn", peers=("torch",)
    ),
    "huge": Job("transpose", "one of 4.3 GB", {"model.w.weight": (32768, 65536)}, "transpose"),
    "13gb": Job("transpose", "13 GB", decoder_shapes(126), "transpose", peers=()),
}


def write_source(job: Job, path: Path) -> None:
    """As the field's own libraries write it: safetensors without checksums, torch files with CRCs."""
    wp.save(random_weights(job.shapes, job.stored_dtype), path)
    if job.suffix == ".safetensors":
        with path.open("r+b") as file:  # Our checksums count only under our spelling of the first key.
            file.seek(8)
            file.write(b'{"__metadata__": ')


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run(job: Job, folder: Path, runs: int) -> None:
    source, recipe = folder / f"source{job.suffix}", folder / "recipe.yaml"
    write_source(job, source)
    recipe.write_text(RECIPES.get(job.recipe, ""))
    outputs = {name: folder / f"{name}.safetensors" for name in ("weightport", "torch", "MLX", "limit")}
    options = ["--recipe", recipe] * bool(job.recipe) + ["--dtype", job.dtype] * bool(job.dtype)
    ours = harness.weightport("convert", source, outputs["weightport"], *options)
    harness.measure(ours)
    blocks = -(-outputs["weightport"].stat().st_size // 2**20)
    contenders = {
        "limit": ["dd", f"if={source}", f"of={outputs['limit']}", "bs=1M", f"count={blocks}", "conv=fsync"],
        "weightport": ours,
        **{
            name: harness.script({"torch": TORCH, "MLX": MLX}[name], source, outputs[name], job.recipe, job.dtype)
            for name in job.peers
        },
    }

    def prepare(name: str) -> None:
        harness.remove(outputs[name])
        harness.remove(outputs["limit"])
        if job.cold:
            evict(source)

    results = harness.race(contenders, runs, prepare)
    for peer in job.peers:
        if not (difference := wp.diff(outputs["weightport"], outputs[peer])):
            raise AssertionError(f"The output differs from {peer}'s: {difference}")
    harness.print_race(job.title, job.input, results)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS)[:3], help=f"any of: {' '.join(JOBS)}")
    arguments = parser.parse_args()
    harness.print_race_header()
    for name in arguments.jobs:
        with harness.workspace(arguments.folder) as folder:
            run(JOBS[name], folder, arguments.runs)


if __name__ == "__main__":
    main()
