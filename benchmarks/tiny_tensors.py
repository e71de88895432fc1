"""Reading many tiny tensors from torch and npz files, against torch.load and np.load. Import time is not counted."""

from functools import partial

import numpy as np
import torch

import weightport as wp
from benchmarks.harness import arguments, print_header, print_row, race_calls, workspace


def save_torch(path, arrays, **options):
    torch.save({name: torch.tensor(array) for name, array in arrays.items()}, path, **options)


def load_npz(path):
    with np.load(path) as file:
        return dict(file)


def load_weightport(path, found):
    with wp.open(path) as checkpoint:
        found.update(checkpoint.arrays())


# The file's name, how its own library saves it, and how that loads it.
FORMATS = {
    "zip.pt": (save_torch, torch.load),
    "legacy.pt": (partial(save_torch, _use_new_zipfile_serialization=False), torch.load),
    "stored.npz": (lambda path, arrays: np.savez(path, **arrays), load_npz),
    "deflated.npz": (lambda path, arrays: np.savez_compressed(path, **arrays), load_npz),
}


def main() -> None:
    parser = arguments(__doc__, runs=1)
    parser.add_argument("--tensors", type=int, default=100_000)
    options = parser.parse_args()
    values = np.random.default_rng(0).standard_normal((options.tensors, 4, 4), np.float32)
    arrays = {f"layers.{index}.weight": array for index, array in enumerate(values)}
    print_header("file", "its own library", "weightport", "speed-up")
    with workspace(options.folder) as folder:
        for name, (save, load) in FORMATS.items():
            path, found = folder / name, {}
            save(path, arrays)
            contenders = {"peer": partial(load, path), "ours": partial(load_weightport, path, found)}
            best = race_calls(contenders, options.runs)
            assert list(found) == list(arrays) and np.array_equal(list(found.values()), values)
            print_row(name, f"{best['peer']:.2f} s", f"{best['ours']:.2f} s", f"{best['peer'] / best['ours']:.1f}x")


if __name__ == "__main__":
    main()
