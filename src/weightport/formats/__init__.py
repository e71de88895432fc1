"""Checkpoint formats. Each is one module and one line in a table here.

A file format's module has `read(file, request) -> Checkpoint` and, where its first bytes do not settle that a file is
its own, `sniff(head, file) -> bool`. A folder format's has `sniff_folder(names, folder) -> bool` and
`read_folder(request) -> Checkpoint`. One that we write also has `layout(checkpoint) -> Layout`.
"""

import re
from importlib import import_module
from types import ModuleType

_ZIP = rb"PK\x03\x04|PK\x05\x06"
_MSGPACK_MAP = rb"(?:[\x81-\x8f]|\xde..|\xdf....)[\x00-\x3f\xa0-\xbf\xd9-\xdb]."  # With text or a number for a key.
_MSGPACK_LIST = rb"[\x90-\x9f\xdc\xdd].*\x01\x93[\x90-\x9f]"  # With one of Flax's arrays in it.
_MSGPACK_ARRAY = rb"[\xc7-\xc9\xd4-\xd8].{0,4}[\x01\x03]\x93"

# How each format's files start, so that only a likely module is imported. Those without a magic number come last.
FILE_FORMATS = {
    "safetensors": rb".{5}\0\0\0 *\{",
    "pytorch.zip": _ZIP,
    "pytorch.exported": _ZIP,
    "npy.npz": _ZIP,
    "hdf5.keras_archive": _ZIP,
    "pytorch.legacy": rb"\x80.{1,10}\x8a\x0a\x6c\xfc\x9c\x46|L119547037146038801333356L|.{257}ustar",
    "npy.npy": rb"\x93NUMPY|\{[^\n]*(?:\n\x93|\n?\Z)",
    "gguf": rb"GGUF",
    "hdf5.files": rb"(?:|.{512}|.{1024}|.{2048})\x89HDF\r\n\x1a\n",  # A block of the writer's own may come first.
    "netcdf": rb"CDF[\x01\x02\x05]",
    "burn.pack": rb"NRUB",
    "burn.record": rb".{0,100}burn_core::record::\w+::\w+Recorder",
    "burn.gzipped": rb"\x1f\x8b",
    "hdf5.keras_shards": rb'.{0,3}\s*\{.*"weight_map".*\.weights\.h5"',
    "tensorflow.bundle": rb".{0,8}\0\0",  # Its first key is empty.
    "onnx.model": rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]",  # The IR version, then another field.
    "flax": b"|".join([_MSGPACK_MAP, _MSGPACK_LIST, _MSGPACK_ARRAY]),
    # Protocols 0 and 1 have no magic number: they start with a dict, a list or a class.
    "pickles.plain": rb"\x80[\x02-\x05]|\(*(?:\([dl]p\d|[}\]]q|c[\w.]+\r?\n\w+\r?\n[pq(])",
}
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


def starts_as(name: str, head: bytes) -> bool:
    """Whether a file's first bytes are those of the format in the module `name`."""
    return re.match(FILE_FORMATS[name], head, re.DOTALL) is not None
