"""Each format against its own library: reading every tensor, and converting to safetensors.

Name the formats to run; all of them take about ten minutes. burn has no Python library, so its peer is a script on
cbor2 or msgpack. TensorFlow is skipped unless it is installed.
"""

import os
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

from benchmarks import harness


@dataclass(frozen=True)
class Format:
    """Code that saves the dict `arrays` to `path`, and code that sets `arrays` from `path`."""

    file: str
    library: str
    write: str
    read: str


OURS = "import weightport\narrays = weightport.open(path).arrays()"
WRITTEN_BY_US = "import weightport\nweightport.save(arrays, path)"

FORMATS = {
    "torch": Format(
        "a.pt",
        "torch",
        "import torch\ntorch.save({name: torch.tensor(a) for name, a in arrays.items()}, path)",
        "import torch\narrays = {name: t.numpy() for name, t in torch.load(path, weights_only=True).items()}",
    ),
    "npz": Format(
        "a.npz", "numpy", "import numpy\nnumpy.savez(path, **arrays)", "import numpy\narrays = dict(numpy.load(path))"
    ),
    "flax": Format(
        "a.msgpack",
        "flax",
        "import flax.serialization\npath.write_bytes(flax.serialization.to_bytes(arrays))",
        "import flax.serialization\narrays = flax.serialization.msgpack_restore(path.read_bytes())",
    ),
    "orbax": Format(
        "a",
        "orbax",
        "import orbax.checkpoint as ocp\nocp.PyTreeCheckpointer().save(path, arrays)",
        "import orbax.checkpoint as ocp\narrays = ocp.PyTreeCheckpointer().restore(path)",
    ),
    "keras": Format(
        "a.weights.h5",
        "h5py",
        """
        import h5py
        with h5py.File(path, "w") as file:
            file.create_group("vars").update(arrays)
        """,
        """
        import h5py
        with h5py.File(path) as file:
            arrays = {name: dataset[()] for name, dataset in file["vars"].items()}
        """,
    ),
    "netcdf": Format(
        "a.nc",
        "netCDF4",
        """
        import netCDF4
        with netCDF4.Dataset(path, "w") as file:
            for size in {size for a in arrays.values() for size in a.shape}:
                file.createDimension(f"n{size}", size)
            for name, a in arrays.items():
                file.createVariable(name, a.dtype, [f"n{size}" for size in a.shape])[:] = a
        """,
        """
        import netCDF4
        with netCDF4.Dataset(path) as file:
            file.set_auto_maskandscale(False)
            arrays = {name: variable[:] for name, variable in file.variables.items()}
        """,
    ),
    "tensorflow": Format(
        "a",
        "tensorflow",
        """
        import tensorflow as tf
        whole, values = [""] * len(arrays), list(arrays.values())
        tf.raw_ops.SaveV2(prefix=f"{path}/a", tensor_names=[*arrays], shape_and_slices=whole, tensors=values)
        """,
        """
        import tensorflow as tf
        reader = tf.train.load_checkpoint(f"{path}/a")
        arrays = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
        """,
    ),
    "gguf": Format(
        "a.gguf",
        "gguf",
        """
        import gguf
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_token_list([f"token{number}" for number in range(32000)])
        for name, a in arrays.items():
            writer.add_tensor(name, a)
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
        """,
        "import gguf, numpy\narrays = {t.name: numpy.array(t.data) for t in gguf.GGUFReader(path).tensors}",
    ),
    "onnx": Format(
        "a.onnx",
        "onnx",
        """
        import onnx
        model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], []))
        model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in arrays.items())
        onnx.save(model, path)
        """,
        "import onnx\narrays = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}",
    ),
    "bpk": Format(
        "a.bpk",
        "cbor2",
        WRITTEN_BY_US,
        """
        import cbor2, math, numpy
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(10)[6:], "little")
            index = cbor2.loads(file.read(length))["tensors"]
        start, arrays = math.ceil((10 + length) / 256) * 256, {}
        for name, entry in index.items():
            flat = numpy.fromfile(path, "f4", math.prod(entry["shape"]), offset=start + entry["data_offsets"][0])
            arrays[name] = flat.reshape(entry["shape"])
        """,
    ),
    "mpk": Format(
        "a.mpk",
        "msgpack",
        WRITTEN_BY_US,
        """
        import msgpack, numpy
        fields = {name: field["param"] for name, field in msgpack.unpackb(path.read_bytes())["item"].items()}
        arrays = {name: numpy.frombuffer(p["bytes"], "f4").reshape(p["shape"]) for name, p in fields.items()}
        """,
    ),
}

WITH_PATH = "import pathlib, sys\npath = pathlib.Path(sys.argv[1])"
WEIGHTS = """
from benchmarks.weights import decoder_shapes, random_weights
weights = random_weights(decoder_shapes(layers=5, width=int(sys.argv[2])), "float32")
arrays = {name.replace(".", "_"): array for name, array in weights.items()}
"""
# Ours is durable when it returns, so the script's output is synced too.
TO_SAFETENSORS = """
import os, safetensors.numpy
safetensors.numpy.save_file(arrays, sys.argv[2])
os.fsync(os.open(sys.argv[2], os.O_RDONLY))
"""


def program(*parts: str) -> str:
    return "\n".join(map(dedent, (WITH_PATH, *parts)))


def run(name: str, folder: Path, width: int, runs: int) -> None:
    format = FORMATS[name]
    path, output = folder / format.file, folder / "out.safetensors"
    harness.measure(harness.script(program(WEIGHTS, format.write), path, str(width)))
    readers = {"ours": OURS, "theirs": dedent(format.read)}
    # In this process and after one run that imports the libraries, which would otherwise decide the race.
    reads = harness.race_calls({who: partial(read, code, path) for who, code in readers.items()}, runs + 1)
    converters = {
        "ours": harness.weightport("convert", path, output),
        "theirs": harness.script(program(format.read, TO_SAFETENSORS), path, output),
    }
    conversions = harness.race(converters, runs, lambda _: harness.remove(output))
    harness.print_row(
        name,
        format.library,
        *(f"{seconds:.2f} s" for seconds in reads.values()),
        f"{reads['theirs'] / reads['ours']:.1f}x",
        *conversions.values(),
        f"{conversions['theirs'].seconds / conversions['ours'].seconds:.1f}x",
    )


def read(code: str, path: Path) -> None:
    exec(code, {"path": path})


def main() -> None:
    parser = harness.arguments(__doc__, runs=3)
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"any of {', '.join(FORMATS)} (default: all)")
    parser.add_argument("--width", type=int, default=2048, help="the model's width; the default gives 1.3 GB")
    options = parser.parse_args()
    if unknown := set(options.formats) - FORMATS.keys():
        parser.error(f"unknown format {unknown.pop()!r}")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    harness.print_header("format", "peer", "read", "peer's read", "speed-up", "convert", "script", "speed-up")
    for name in options.formats or FORMATS:
        if find_spec(FORMATS[name].library) is None:
            print(f"{name}: skipped, since {FORMATS[name].library} is not installed")
            continue
        with harness.workspace(options.folder) as folder:
            run(name, folder, options.width, options.runs)


if __name__ == "__main__":
    main()
