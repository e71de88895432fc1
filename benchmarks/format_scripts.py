"""Each format as its own library writes and reads it. burn has no Python library, so it gets cbor2 and msgpack."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import weightport
from benchmarks import harness


@dataclass(frozen=True)
class Format:
    """Code that saves the dict `arrays` to `path`, and code that sets `arrays` from `path`."""

    file: str
    library: str
    write: str
    read: str


_TO_TORCH = "import torch\ntensors = {name: torch.from_numpy(a) for name, a in arrays.items()}"
_TORCH_LOAD = "import torch\narrays = {name: t.numpy() for name, t in torch.load(path, weights_only=True).items()}"

FORMATS = {
    "safetensors": Format(
        "a.safetensors",
        "safetensors",
        "import safetensors.numpy\nsafetensors.numpy.save_file(arrays, path)",
        "import safetensors.numpy\narrays = safetensors.numpy.load_file(path)",
    ),
    "torch": Format("a.pt", "torch", f"{_TO_TORCH}\ntorch.save(tensors, path)", _TORCH_LOAD),
    "torch-legacy": Format(
        "a.pth", "torch", f"{_TO_TORCH}\ntorch.save(tensors, path, _use_new_zipfile_serialization=False)", _TORCH_LOAD
    ),
    "dcp": Format(
        "a.dcp",
        "torch",
        f"{_TO_TORCH}\nimport torch.distributed.checkpoint as dcp\ndcp.save(tensors, checkpoint_id=path)",
        """
        import torch, torch.distributed.checkpoint as dcp
        listed = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        tensors = {name: torch.empty(entry.size) for name, entry in listed.items()}
        dcp.load(tensors, checkpoint_id=path)
        arrays = {name: t.numpy() for name, t in tensors.items()}
        """,
    ),
    "pt2": Format(
        "a.pt2",
        "torch",
        """
        import torch
        model = torch.nn.Identity()
        for name, a in arrays.items():
            model.register_buffer(name, torch.from_numpy(a))
        torch.export.save(torch.export.export(model, (torch.ones(1),)), path)
        """,
        "import torch\narrays = {name: t.numpy() for name, t in torch.export.load(path).state_dict.items()}",
    ),
    "pickle": Format(
        "a.pkl",
        "pickle",
        "import pickle\nwith open(path, 'wb') as file:\n    pickle.dump(arrays, file)",
        "import pickle\nwith open(path, 'rb') as file:\n    arrays = pickle.load(file)",
    ),
    "npy": Format(
        "a.eqx",
        "numpy",
        "import numpy\nwith open(path, 'wb') as file:\n    for a in arrays.values():\n        numpy.save(file, a)",
        """
        import numpy
        with open(path, "rb") as file:
            arrays = {}
            while file.peek(1):
                arrays[str(len(arrays))] = numpy.load(file)
        """,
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
        "a.orbax",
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
        "a.tf",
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
        """
        import cbor2
        index, end = {}, 0
        for name, a in arrays.items():
            begin = end + -end % 256
            end = begin + a.nbytes
            index[name] = {"dtype": "F32", "shape": a.shape, "data_offsets": (begin, end)}
        head = cbor2.dumps({"tensors": index, "metadata": {"version": "0.20"}})
        with open(path, "wb") as file:
            file.write(b"NRUB\\1\\0" + len(head).to_bytes(4, "little") + head)
            for a in arrays.values():
                file.write(bytes(-file.tell() % 256))
                file.write(a)
        """,
        """
        import cbor2, math, numpy
        data = numpy.fromfile(path, "u1")
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(10)[6:], "little")
            index = cbor2.loads(file.read(length))["tensors"]
        start, arrays = math.ceil((10 + length) / 256) * 256, {}
        for name, entry in index.items():
            flat = numpy.frombuffer(data, "f4", math.prod(entry["shape"]), start + entry["data_offsets"][0])
            arrays[name] = flat.reshape(entry["shape"])
        """,
    ),
    "mpk": Format(
        "a.mpk",
        "msgpack",
        """
        import msgpack
        item = {
            name: {"id": f"{2 * id:013}", "param": {"bytes": a.tobytes(), "shape": a.shape, "dtype": "F32"}}
            for id, (name, a) in enumerate(arrays.items())
        }
        metadata = {"format": "burn_core::record::file::NamedMpkFileRecorder", "version": "0.20"}
        path.write_bytes(msgpack.packb({"metadata": metadata, "item": item, "_b": []}))
        """,
        """
        import msgpack, numpy
        fields = {name: field["param"] for name, field in msgpack.unpackb(path.read_bytes())["item"].items()}
        arrays = {name: numpy.frombuffer(p["bytes"], "f4").reshape(p["shape"]) for name, p in fields.items()}
        """,
    ),
}

WRITABLE = ("safetensors", "torch", "npz", "flax", "bpk", "mpk")
WEIGHTPORT = Format(
    "",
    "weightport",
    "import weightport\nweightport.save(arrays, path)",
    "import weightport\narrays = weightport.open(path).arrays()",
)

# A first round on one array imports the libraries, which would otherwise decide the race.
_TIMED = """
import gc, json, pathlib, sys, time, safetensors.numpy
write, read, clock, runs, weights, path = sys.argv[1:]
clock, path, arrays = getattr(time, clock), pathlib.Path(path), safetensors.numpy.load_file(weights)
def seconds(code, path, arrays):
    gc.collect()
    start = clock()
    exec(code, {"path": path, "arrays": arrays})
    return clock() - start
small = path.with_name(f"small-{path.name}")
seconds(write, small, {"a": min(arrays.values(), key=len)})
seconds(read, small, None)
written = seconds(write, path, arrays)
print(json.dumps([written, min(seconds(read, path, None) for _ in range(int(runs)))]))
"""
# Our output is durable when we return, so a script's is synced too.
_SYNC = "import os\nos.fsync(os.open(path, os.O_RDONLY))"


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """With the options that both format benchmarks have. `formats` are those whose libraries are at hand."""
    parser.add_argument("formats", nargs="*", metavar="FORMAT", help=f"any of {', '.join(FORMATS)} (default: all)")
    parser.add_argument("--tensorflow", metavar="PYTHON", help="another Python, which has TensorFlow and safetensors")
    parser.add_argument("--cpu-time", action="store_true", help="time calls by CPU use, for a busy machine")
    options = parser.parse_args()
    if unknown := set(options.formats) - FORMATS.keys():
        parser.error(f"unknown format {unknown.pop()!r}")
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    options.formats = options.formats or list(FORMATS)
    for name in list(options.formats):
        if python_for(FORMATS[name], options) == sys.executable and not find_spec(FORMATS[name].library):
            print(f"{name}: skipped, since {FORMATS[name].library} is not installed")
            options.formats.remove(name)
    return options


def python_for(format: Format, options: argparse.Namespace) -> str:
    return options.tensorflow if options.tensorflow and format.library == "tensorflow" else sys.executable


def write_and_read(format: Format, weights: Path, path: Path, options: argparse.Namespace) -> tuple[float, float]:
    """Seconds to write the safetensors file `weights` to `path` and to read that back, in a process of their own."""
    write = "\n".join([dedent(format.write), _SYNC])
    clock = "process_time" if options.cpu_time else "perf_counter"
    words = [write, dedent(format.read), clock, str(options.runs), weights, path]
    done = subprocess.run([python_for(format, options), "-c", _TIMED, *words], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{format.library} failed:\n{done.stderr}")
    return tuple(json.loads(done.stdout.splitlines()[-1]))


def our_read(path: Path, options: argparse.Namespace) -> tuple[float, dict]:
    """The best time to read every tensor, and the arrays."""
    clock, best = time.process_time if options.cpu_time else time.perf_counter, float("inf")
    weightport.open(path.with_name(f"small-{path.name}")).arrays()
    for _ in range(options.runs):
        arrays = None
        start = clock()
        with weightport.open(path) as checkpoint:
            arrays = checkpoint.arrays()
        best = min(best, clock() - start)
    return best, arrays


def conversion(
    source: Format, target: Format, paths: tuple[Path, Path], options: argparse.Namespace
) -> harness.Command:
    """The script that someone would write instead of `weightport convert`."""
    use_path = "import pathlib, sys\npath = pathlib.Path(sys.argv[{}])"
    parts = (use_path.format(1), source.read, use_path.format(2), target.write, _SYNC)
    return [python_for(source, options), "-c", "\n".join(map(dedent, parts)), *paths]
