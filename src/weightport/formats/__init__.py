"""Checkpoint formats. Each is one module and one line in a table here.

A file format's module has `sniff(head, file) -> bool` and `read(file, request) -> Checkpoint`; a folder format's has
`sniff_folder(names, folder) -> bool` and `read_folder(request) -> Checkpoint`; one that we write also has
`layout(checkpoint) -> Layout`. Sniffing imports the modules in turn, so they import their libraries only to read.
"""

from importlib import import_module
from types import ModuleType

# In the order of sniffing: the common first, those without a magic number last.
FILE_FORMATS = (
    "safetensors",
    "pytorch.zip",
    "pytorch.legacy",
    "hdf5.keras_archive",
    "npy.npz",
    "npy.npy",
    "gguf",
    "hdf5.files",
    "netcdf",
    "burn.pack",
    "burn.record",
    "burn.gzipped",
    "hdf5.keras_shards",
    "tensorflow.bundle",
    "onnx",
    "flax",
    "pickles.plain",
)
FOLDER_FORMATS = ("pytorch.dcp", "tensorflow.bundle", "orbax.folders")

# The name for `format=`: its module and the suffixes that choose it.
WRITTEN_FORMATS = {
    "safetensors": ("safetensors", (".safetensors",)),
    "npz": ("npy.npz", (".npz",)),
    "torch": ("pytorch.zip", (".pt", ".pth", ".bin", ".ckpt")),
    "flax-msgpack": ("flax", (".msgpack",)),
    "burn": ("burn.pack", (".bpk",)),
    "burn-mpk": ("burn.record", (".mpk",)),
}


def module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
