"""Checkpoints in several files, as Hugging Face libraries write them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_TENSORS, check_limit
from weightport.formats.common import named_file
from weightport.formats.request import Request
from weightport.sources.pieces import join_pieces
from weightport.sources.sniffing import read_file
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.tensor import Tensor

INDEX_SUFFIX = ".index.json"


def weight_map(index: Location) -> dict[str, str]:
    """Which shard holds each tensor."""
    content = index.read_json()
    found = content.get("weight_map") if isinstance(content, dict) else None
    if not isinstance(found, dict) or not all(isinstance(shard, str) for shard in found.values()):
        raise FormatError(f"{index} is JSON, but no shard index: it has no `weight_map` from tensor names to files.")
    check_limit(len(found), MAX_TENSORS, "tensors", str(index))
    return found


def read_index(request: Request) -> Checkpoint:
    index = request.location
    if request.is_shard:
        raise FormatError(f"{index} is named as a shard, but it is JSON.")
    homes = weight_map(index)
    files = {name: named_file(index.parent, name, index) for name in dict.fromkeys(homes.values())}
    return _read_files(replace(request, location=index.parent), files, homes)


def read_shards(request: Request, names: Sequence[str]) -> Checkpoint:
    """Files of a folder that has no index for them."""
    return _read_files(request, {name: request.location.child(name) for name in names}, {})


def read_ranks(request: Request, files: Mapping[str, str]) -> Checkpoint:
    """Files of a folder, by rank, that each hold a slice of every tensor under its name. The rank leads the names."""
    folder = request.location
    with ExitStack() as opened:
        tree = {}
        for rank, name in files.items():
            part = opened.enter_context(read_file(replace(request, location=folder.child(name), is_shard=True)))
            tree[rank] = {**part, **part.extras}
        whole = Checkpoint.from_tree(tree, str(folder), format=part.format, metadata=part.metadata, folder=folder)
        return replace(whole, paths=None, closers=(opened.pop_all().close,))


def _read_files(request: Request, files: Mapping[str, Location], homes: Mapping[str, str]) -> Checkpoint:
    """Files of one folder, by name, as one checkpoint. `homes` says which of them must hold which tensor."""
    folder = request.location
    with ExitStack() as opened:
        shards = {
            name: opened.enter_context(read_file(replace(request, location=location, is_shard=True)))
            for name, location in files.items()
        }
        tensors = _merge_tensors(shards, homes, folder)
        extras = Extras({name: value for shard in shards.values() for name, value in shard.extras.items()})
        metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
        format = next((shard.format for shard in shards.values()), "safetensors")
        merged = Checkpoint(tensors, format, metadata, extras, origin=str(folder), folder=folder)
        return replace(join_pieces(merged, shards.values()), closers=(opened.pop_all().close,))


def _merge_tensors(shards: Mapping[str, Checkpoint], homes: Mapping[str, str], folder: Location) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, home in homes.items():
        if (tensor := shards[home].get(name)) is not None:
            tensors[name] = tensor
        elif name not in shards[home].extras:
            origin = shards[home].origin
            raise FormatError(f"{origin} lacks {name!r}, which the index puts there. They are from different saves.")
    for shard in shards.values():
        for name in [name for name in shard if name not in homes]:
            if name in tensors:
                raise FormatError(f"{folder}: two shards hold {name!r}, and no index says which is right.")
            tensors[name] = shard[name]
    return tensors
