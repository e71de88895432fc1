"""Checkpoints in several files, as Hugging Face libraries write them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from weightport.core.errors import FormatError, NotFoundError
from weightport.core.limits import MAX_TENSORS, check_limit
from weightport.formats.request import Request
from weightport.sources.pieces import join_pieces
from weightport.sources.sniffing import read_file
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint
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
    names = list(dict.fromkeys(homes.values()))
    if absent := [name for name in names if not (index.parent / name).is_file()]:
        more = f" and {len(absent) - 1} more" if absent[1:] else ""
        raise NotFoundError(f"{index} names the shard {absent[0]!r}{more}, missing from its folder. Fetch every shard.")
    return read_shards(replace(request, location=index.parent), names, homes)


def read_shards(request: Request, names: Sequence[str], homes: Mapping[str, str] | None = None) -> Checkpoint:
    """The files `names` of a folder as one checkpoint. `homes` says which of them must hold which tensor."""
    folder, homes = request.location, homes or {}
    with ExitStack() as opened:
        shards = {
            name: opened.enter_context(read_file(replace(request, location=folder.child(name), is_shard=True)))
            for name in names
        }
        tensors: dict[str, Tensor] = {}
        for name, home in homes.items():
            if name not in shards[home]:
                raise FormatError(
                    f"{folder / home} lacks {name!r}, which the index puts there. They are from different saves."
                )
            tensors[name] = shards[home][name]
        for shard in shards.values():
            for name in [name for name in shard if name not in homes]:
                if name in tensors:
                    raise FormatError(f"{folder}: two shards hold {name!r}, and no index says which is right.")
                tensors[name] = shard[name]
        metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
        format = next((shard.format for shard in shards.values()), "safetensors")
        merged = Checkpoint(tensors, format, metadata, origin=str(folder), folder=folder)
        return replace(join_pieces(merged, shards.values()), closers=(opened.pop_all().close,))
