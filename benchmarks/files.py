"""`open`, `save`, `convert`, `verify` and `diff` on safetensors files: called in one process, and as commands.

The peers are the safetensors library with NumPy, and MLX. The copy limit reads the bytes into a reused buffer (for a
write, copies the file and syncs it).
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

import mlx.core as mx
import numpy as np
import safetensors.numpy as st
from safetensors import safe_open

import weightport as wp
from benchmarks import harness
from benchmarks.convert import TINY
from benchmarks.weights import decoder_shapes, random_weights

INPUTS = {
    "1 MB": decoder_shapes(2, 128, 352, 1000),
    "1.4 GB": decoder_shapes(),
    "100,000 tiny": TINY,
    "one of 1 GB": {"w.weight": (16384, 32768)},
}
_RULE = {"from": "{name...}", "when": {"ndim": 2}, "to": "{name...}", "ops": ["transpose"]}
TRANSPOSE = {"rules": [_RULE], "otherwise": "keep"}

_OPEN = "import sys, numpy as np, safetensors as s; a, b, *_ = *(s.safe_open(p, 'np') for p in sys.argv[1:]), 0\n"
SCRIPTS = {
    "inspect": "for k in a.keys(): t = a.get_slice(k); print(k, t.get_dtype(), t.get_shape())",
    "verify": "assert all(np.isfinite(a.get_tensor(k)).all() for k in a.keys())",
    "diff": "assert all(np.array_equal(a.get_tensor(k), b.get_tensor(k)) for k in a.keys())",
}
_MLX_OPEN = "import sys, mlx.core as mx; a, b, *_ = *map(mx.load, sys.argv[1:]), 0\n"
MLX_SCRIPTS = {
    "inspect": "for k, t in a.items(): print(k, t.dtype, t.shape)",
    "verify": "assert all(mx.isfinite(t).all() for t in a.values())",
    "diff": "assert all(mx.array_equal(t, b[k]) for k, t in a.items())",
}

Calls = dict[str, Callable[[], object]]


def read_through(*paths: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def copy_and_sync(source: Path, target: Path) -> None:
    shutil.copyfile(source, target)
    with target.open("rb") as file:
        os.fsync(file.fileno())


def calls(a: Path, b: Path, out: Path, arrays: dict[str, np.ndarray]) -> dict[str, Calls]:
    def shapes() -> list:
        file = safe_open(a, "np")
        return [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118

    def equal() -> bool:
        one, other = safe_open(a, "np"), safe_open(b, "np")
        return all(np.array_equal(one.get_tensor(name), other.get_tensor(name)) for name in arrays)

    return {
        "`open` and list shapes": {
            "weightport": lambda: [tensor.shape for tensor in wp.open(a).values()],
            "safetensors": shapes,
            "MLX": lambda: [array.shape for array in mx.load(str(a)).values()],
        },
        "`open().arrays()`": {
            "weightport": lambda: wp.open(a).arrays(),
            "safetensors": lambda: st.load_file(a),
            "MLX": lambda: (mx.eval(mx.load(str(a))), mx.clear_cache()),
            "limit": lambda: read_through(a),
        },
        "`.numpy()` on each": {
            "weightport": lambda: [tensor.numpy() for tensor in wp.open(a).values()],
            "safetensors": lambda: list(map(safe_open(a, "np").get_tensor, arrays)),
            "limit": lambda: read_through(a),
        },
        "`save`": {
            "weightport": lambda: wp.save(arrays, out),
            "safetensors": lambda: st.save_file(arrays, out),
            "limit": lambda: copy_and_sync(a, out),
        },
        "`convert`, transposing": {
            "weightport": lambda: wp.convert(a, out, recipe=TRANSPOSE),
            "MLX": lambda: mx.save_safetensors(out, {name: array.T for name, array in mx.load(str(a)).items()}),
            "limit": lambda: copy_and_sync(a, out),
        },
        "`verify`": {
            "weightport": lambda: wp.verify(a),
            "safetensors": lambda: all(np.isfinite(array).all() for array in st.load_file(a).values()),
            "limit": lambda: read_through(a),
        },
        "`diff`": {"weightport": lambda: wp.diff(a, b), "safetensors": equal, "limit": lambda: read_through(a, b)},
    }


def run(label: str, folder: Path, runs: int) -> None:
    a, b, out = (folder / f"{name}.safetensors" for name in ("a", "b", "out"))
    arrays = random_weights(INPUTS[label], "float16")
    st.save_file(arrays, a)
    shutil.copyfile(a, b)
    for job, contenders in calls(a, b, out, arrays).items():
        harness.print_race(job, label, harness.race_calls(contenders, runs, lambda _: harness.remove(out)))
    for command in SCRIPTS:
        files = (a, b) if command == "diff" else (a,)
        contenders = {
            "weightport": harness.weightport(command, *files),
            "safetensors": harness.script(_OPEN + SCRIPTS[command], *files),
            "MLX": harness.script(_MLX_OPEN + MLX_SCRIPTS[command], *files),
        }
        harness.print_race(f"`weightport {command}`", label, harness.race(contenders, runs))


def main() -> None:
    parser = harness.arguments(__doc__, runs=3)
    parser.add_argument("inputs", nargs="*", default=list(INPUTS), help=f"any of: {list(INPUTS)}")
    arguments = parser.parse_args()
    harness.print_race_header()
    for label in arguments.inputs:
        with harness.workspace(arguments.folder) as folder:
            run(label, folder, arguments.runs)


if __name__ == "__main__":
    main()
