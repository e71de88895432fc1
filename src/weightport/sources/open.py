"""`weightport.open`."""

import os
import re
from dataclasses import replace
from typing import Any, Unpack

from weightport import formats
from weightport.core.arguments import require_type
from weightport.core.collection import collector_paused
from weightport.core.errors import FormatError, NotFoundError
from weightport.core.names import closest
from weightport.formats.request import Request
from weightport.sources.sniffing import read_file
from weightport.storage.addresses import StoreOptions, locate
from weightport.storage.locations import LocalLocation, Location
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.skeleton import restore_skeleton

_MAX_FOLDER_DEPTH = 4


class OpenOptions(StoreOptions, total=False):
    """What every function that takes a source passes on to `open`."""

    verify: bool
    dequantize: bool
    from_nodes: bool


@collector_paused()
def open(
    source: Any,
    *,
    verify: bool = True,
    dequantize: bool = False,
    from_nodes: bool = False,
    **store: Unpack[StoreOptions],
) -> Checkpoint:
    """A lazy view of a file, a folder, a URL, `hf://org/name[/file]`, a model or a tree of arrays.

    The format is found from the content. Checksums are verified as tensors are read, unless `verify` is false.
    With `dequantize`, quantized tensors appear as float32. With `from_nodes`, an ONNX model also gives the weights
    in its subgraphs and constants.
    """
    if unknown := store.keys() - StoreOptions.__annotations__:
        raise TypeError(f"Unexpected keyword argument {unknown.pop()!r}.")
    for name, flag in {"verify": verify, "dequantize": dequantize, "from_nodes": from_nodes}.items():
        require_type(flag, int, name, "True or False", FormatError)
    if isinstance(source, Checkpoint):
        checkpoint = source
    elif isinstance(source, str | os.PathLike):
        checkpoint = restore_skeleton(_open_location(Request(locate(source, store), verify, from_nodes)))
    elif isinstance(source, list | tuple) and source and all(isinstance(one, str | os.PathLike) for one in source):
        raise FormatError("A list of paths is no source. For shards, name their folder or their index.")
    else:
        from weightport import frameworks

        checkpoint = frameworks.checkpoint(source)
    if dequantize:
        tensors = {name: getattr(tensor, "dequantized", None) or tensor for name, tensor in checkpoint.items()}
        checkpoint = replace(checkpoint, tensors=tensors)
    return checkpoint


def borrow(source: Any, **options: Unpack[OpenOptions]) -> Checkpoint:
    """`open` for a `with` block that must leave a caller's own Checkpoint open."""
    return open(replace(source, closers=()) if isinstance(source, Checkpoint) else source, **options)


def _open_location(request: Request, depth: int = 0) -> Checkpoint:
    location = request.location
    if location.is_file():
        return read_file(request)
    if location.is_folder():
        return _open_folder(request, depth)
    # Sharded safetensors and TensorFlow bundles go by a name that no file has.
    for suffix in (".index.json", ".index"):
        if location.name and (sibling := location.parent.child(f"{location.name}{suffix}")).is_file():
            return read_file(replace(request, location=sibling))
    raise _not_found(location)


def _open_folder(request: Request, depth: int) -> Checkpoint:
    from weightport.sources import folders, shards

    folder = request.location
    names = folder.names()
    chosen = folders.weight_files(names, str(folder))
    if ranks := folders.ranks(chosen):
        return shards.read_ranks(request, ranks)
    if not chosen:
        for reader in map(formats.module, formats.FOLDER_FORMATS):
            if reader.sniff_folder(names, folder):
                return replace(reader.read_folder(request), origin=str(folder), folder=folder)
        chosen = folders.latest_step(names) or folders.other_files(names, str(folder))
    if len(chosen) > 1:
        return shards.read_shards(request, chosen)
    if not chosen or depth > _MAX_FOLDER_DEPTH:
        raise FormatError(f"{folder} holds no checkpoint. {folders.describe(names)}")
    return _open_location(replace(request, location=folder.child(chosen[0])), depth + 1)


def _not_found(location: Location) -> NotFoundError:
    message = f"{location} does not exist."
    if location.parent.is_folder() and (near := closest(location.name, location.parent.names())):
        message += f" Did you mean {near!r}?"
    if isinstance(location, LocalLocation) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name := location.path.as_posix()):
        message += f" For a model on the Hugging Face hub, write hf://{name}."
    return NotFoundError(message)
