"""What each target does with an input. Where a checksum would stop every mutation, the target goes around it."""

import contextlib
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import weightport as wp
from fuzz import library_seeds, seeds

MAX_READ_BYTES = 1 << 22  # A sound file may describe far more than it stores.


@dataclass(frozen=True)
class Target:
    seeds: Callable[[Path], Iterable[bytes]]
    """Makes sound inputs, and leaves in the folder any file that they need beside them."""
    run: Callable[[bytes, Path], object]


def read_all(source: Path, **options: bool) -> None:
    with wp.open(source, **options) as checkpoint:
        checkpoint.tree(lazy=True)
        if checkpoint.nbytes <= MAX_READ_BYTES:
            checkpoint.arrays()


def read_file(data: bytes, folder: Path, name: str = "input") -> None:
    (folder / name).write_bytes(data)
    read_all(folder / name, verify=False)
    read_all(folder / name)


def read_pickle(data: bytes, folder: Path) -> None:
    with zipfile.ZipFile(folder / "input", "w") as archive:
        archive.writestr("archive/data.pkl", data)
        for key in range(3):
            archive.writestr(f"archive/data/{key}", bytes(range(256)))
    read_all(folder / "input")
    from weightport import formats  # Not earlier, or atheris would not see it.

    with wp.open(folder / "input") as checkpoint:
        for name in ("pytorch.zip", "safetensors"):  # Whatever was read must be writable, or refused.
            formats.module(name).layout(checkpoint)


def read_exported(data: bytes, folder: Path) -> None:
    with zipfile.ZipFile(folder / "input", "w") as archive:
        archive.writestr("a/data/weights/model_weights_config.json", data)
        for number in range(2):
            archive.writestr(f"a/data/weights/weight_{number}", bytes(range(256)))
    read_all(folder / "input")


def read_dcp(data: bytes, folder: Path) -> None:
    (folder / "dcp" / ".metadata").write_bytes(data)
    read_all(folder / "dcp")


def read_orbax(data: bytes, folder: Path) -> None:
    from google_crc32c import value as crc32c

    files = library_seeds.files_in(folder / "orbax")
    file, data = files[int.from_bytes(data[:1]) % len(files)], data[1:]
    sound = file.read_bytes()
    if file.name != "_METADATA":  # An OCDBT table, whose length is fixed by what points at it.
        data = data.ljust(len(sound))[: len(sound) - 4]
        data += crc32c(data).to_bytes(4, "little")
    file.write_bytes(data)
    try:
        read_all(folder / "orbax")
    finally:
        file.write_bytes(sound)


def read_recipe(data: bytes, folder: Path) -> None:
    (folder / "input.yaml").write_bytes(data)
    recipe = wp.Recipe.open(folder / "input.yaml")
    recipe.plan({name: np.ones(shape, np.float32) for name, shape in seeds.RECIPE_SOURCE.items()})
    wp.Recipe.from_text(recipe.inverse().text)


def read_trace(data: bytes, folder: Path) -> None:
    with wp.open(folder / "sound.trace") as sound:
        metadata = {seeds.TRACE_KEY: data.decode(errors="replace")}
        wp.save(sound, folder / "input.safetensors", metadata=metadata)
    trace = wp.Trace.open(folder / "input.safetensors")
    for call in trace.calls:
        trace.children(call)
        trace.weights_of(call)


TARGETS = {
    "safetensors": Target(seeds.written(".safetensors"), read_file),
    "pickle": Target(seeds.pickles, read_pickle),
    "torch-legacy": Target(seeds.legacy_files, read_file),
    "pt2": Target(seeds.exported_listing, read_exported),
    "dcp": Target(seeds.dcp_index, read_dcp),
    "zip": Target(seeds.zip_files, read_file),
    "npy": Target(seeds.npy_files, read_file),
    "msgpack": Target(seeds.written(".msgpack"), read_file),
    "burn": Target(seeds.written(".bpk", ".mpk"), read_file),
    "tensorflow": Target(seeds.tensorflow_index, lambda data, folder: read_file(data, folder, "model.index")),
    "gguf": Target(library_seeds.gguf_files, read_file),
    "onnx": Target(library_seeds.onnx_files, read_file),
    "netcdf": Target(library_seeds.netcdf_files, read_file),
    "hdf5": Target(library_seeds.hdf5_files, read_file),
    "orbax": Target(library_seeds.orbax_files, read_orbax),
    "recipe": Target(seeds.recipes, read_recipe),
    "trace": Target(seeds.trace_header, read_trace),
}


def write_seeds(target: str, folder: Path) -> None:
    (folder / "seeds").mkdir()
    for number, data in enumerate(TARGETS[target].seeds(folder)):
        (folder / "seeds" / str(number)).write_bytes(data)


def attempt(target: str, folder: Path, data: bytes) -> None:
    with contextlib.suppress(wp.WeightportError):
        TARGETS[target].run(data, folder)
