"""Planning a mixture-of-experts checkpoint from its headers, and converting on dask workers."""

import json
import os
from math import prod
from pathlib import Path

import weightport as wp
from benchmarks import harness
from benchmarks.convert import RECIPES
from benchmarks.weights import decoder_shapes, random_weights

LAYERS, EXPERTS, SHARDS = 87, 384, 160
STACK_EXPERTS = """
rules:
  - from: model.layers.{i}.mlp.experts.{e}.{which}_proj.weight
    to: layers.{i}.experts.{which}.kernel
    ops: [transpose, stack: {over: e}]
"""


def write_hollow_experts(folder: Path) -> int:
    """Shards with true headers and sizes, whose data is a hole. Returns the number of tensors."""
    shapes = {"gate": (2048, 7168), "up": (2048, 7168), "down": (7168, 2048)}
    names = [
        (f"model.layers.{i}.mlp.experts.{e}.{which}_proj.weight", shape)
        for i in range(LAYERS)
        for e in range(EXPERTS)
        for which, shape in shapes.items()
    ]
    homes, size = {}, prod(shapes["gate"])
    for number in range(SHARDS):
        home = f"model-{number + 1:05}-of-{SHARDS:05}.safetensors"
        mine = names[number * len(names) // SHARDS : (number + 1) * len(names) // SHARDS]
        entries = {
            name: {"dtype": "F8_E4M3", "shape": shape, "data_offsets": [i * size, (i + 1) * size]}
            for i, (name, shape) in enumerate(mine)
        }
        header = json.dumps(entries).encode()
        (folder / home).write_bytes(len(header).to_bytes(8, "little") + header)
        os.truncate(folder / home, 8 + len(header) + len(mine) * size)
        homes |= dict.fromkeys(entries, home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return len(names)


def planning(folder: Path, runs: int) -> None:
    count = write_hollow_experts(folder)
    (recipe := folder / "stack.yaml").write_text(STACK_EXPERTS)
    contenders = {
        "`Recipe.plan`": harness.script(
            "import sys, weightport as wp; wp.Recipe.open(sys.argv[1]).plan(sys.argv[2])", recipe, folder
        ),
        "`convert --dry-run`": harness.weightport("convert", folder, folder / "out", "--recipe", recipe, "--dry-run"),
        "`inspect`": harness.weightport("inspect", folder),
    }
    for name, result in harness.race(contenders, runs).items():
        harness.print_row(f"{name}, {count:,} tensors in {SHARDS} shards", result)


def cluster(folder: Path, runs: int) -> None:
    from distributed import Client, LocalCluster

    size = wp.save(random_weights(decoder_shapes(24)), source := folder / "source.safetensors").nbytes
    (recipe := folder / "transpose.yaml").write_text(RECIPES["transpose"])
    settings = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings) as workers, Client(workers) as client:
        options = {"recipe": recipe, "max_shard_size": "500MB"}
        contenders = {
            "here": lambda: wp.convert(source, folder / "here", **options),
            "worker": lambda: wp.convert(source, folder / "worker", scheduler=client, **options),
        }
        seconds = harness.race_calls(contenders, runs, lambda name: (harness.remove(folder / name), os.sync()))
        (status,) = client.run(lambda: Path("/proc/self/status").read_text()).values()
    if not wp.diff(folder / "here", folder / "worker"):
        raise AssertionError("The worker's output differs.")
    peak = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    harness.print_row(f"transpose {size / 1e9:.1f} GB in this process", f"{seconds['here']:.2f} s")
    harness.print_row("the same on one dask worker", f"{seconds['worker']:.2f} s, {peak:.0f} MB")


def main() -> None:
    arguments = harness.arguments(__doc__, runs=3).parse_args()
    harness.print_header("job", "weightport")
    for job in (planning, cluster):
        with harness.workspace(arguments.folder) as folder:
            job(folder, arguments.runs)


if __name__ == "__main__":
    main()
