"""Reading and writing many 4x4 tensors, against each format's own library. Import time is not counted."""

import argparse
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks import format_scripts, harness
from benchmarks.format_scripts import FORMATS, WEIGHTPORT, WRITABLE

# These libraries would take minutes over 100,000 tensors, so they get a share of them.
SHARES = {"torch": 0.3, "torch-legacy": 0.3, "npz": 0.3, "npy": 0.3, "keras": 0.1, "gguf": 0.1}
SHARES |= dict.fromkeys(("dcp", "pt2", "orbax", "netcdf"), 0.01)


def race(name: str, folder: Path, options: argparse.Namespace) -> None:
    count = max(1, round(options.tensors * SHARES.get(name, 1)))
    values = np.random.default_rng(0).standard_normal((count, 4, 4), np.float32)
    weights, path = folder / "weights.safetensors", folder / FORMATS[name].file
    safetensors.numpy.save_file({f"layers_{index}_weight": array for index, array in enumerate(values)}, weights)
    their_write, their_read = format_scripts.write_and_read(FORMATS[name], weights, path, options)
    read, arrays = format_scripts.our_read(path, options)
    assert sorted(array.tobytes() for array in arrays.values()) == sorted(array.tobytes() for array in values)
    cells = compared(read, their_read)
    if name in WRITABLE:
        write, _ = format_scripts.write_and_read(WEIGHTPORT, weights, path, options)
        cells += compared(write, their_write)
    harness.print_row(name, f"{count:,}", *cells, *[""] * (6 - len(cells)))


def compared(ours: float, theirs: float) -> list[str]:
    return [f"{ours:.2f} s", f"{theirs:.2f} s", f"{theirs / ours:.1f}x"]


def main() -> None:
    parser = harness.arguments(__doc__, runs=1)
    parser.add_argument("--tensors", type=int, default=100_000)
    options = format_scripts.parse_options(parser)
    harness.print_header("format", "tensors", "read", "peer's", "speed-up", "write", "peer's", "speed-up")
    for name in options.formats:
        with harness.workspace(options.folder) as folder:
            race(name, folder, options)


if __name__ == "__main__":
    main()
