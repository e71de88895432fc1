"""Checkpoint formats. Each is one module and one line in a table here.

A file format's module has `sniff(head, file) -> bool` and `read(file, request) -> Checkpoint`; a folder format's has
`sniff_folder(names) -> bool` and `read_folder(request) -> Checkpoint`; one that we write also has
`layout(checkpoint) -> Layout`. Sniffing imports the modules in turn, so they import their libraries only to read.
"""

from importlib import import_module
from types import ModuleType

# In the order of sniffing: the common first, those without a magic number last.
FILE_FORMATS = (
    "safetensors",
    "pytorch.zip",
    "pytorch.legacy",
    "npy.npz",
    "npy.npy",
)
FOLDER_FORMATS: tuple[str, ...] = ()

# The name for `format=`: its module and the suffixes that choose it.
WRITTEN_FORMATS = {
    "safetensors": ("safetensors", (".safetensors",)),
    "npz": ("npy.npz", (".npz",)),
    "torch": ("pytorch.zip", (".pt", ".pth", ".bin", ".ckpt")),
}


def module(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")
