"""torch.distributed.checkpoint (DCP) folders: a pickled index, and files of chunks, one for each rank."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import msgspec

from weightport.core import trees
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_DEPTH, MAX_RANK
from weightport.core.names import natural_key
from weightport.formats.common import open_named
from weightport.formats.mosaic import mosaic
from weightport.formats.pickles.graph import Node
from weightport.formats.pickles.machine import unpickle
from weightport.formats.pickles.standard import STANDARD_READERS, first_argument
from weightport.formats.pickles.trees import Unfolder
from weightport.formats.pytorch import SAVED_BY_TORCH
from weightport.formats.pytorch.chunks import Chunk, RankFile
from weightport.formats.pytorch.dtypes import TORCH_TYPES
from weightport.formats.pytorch.storages import unsupported
from weightport.formats.request import Request
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.derived import zeros
from weightport.tensors.strided import check_shape
from weightport.tensors.tensor import Tensor

_INDEX = re.compile(r"(__\d+)?\.metadata")
_Shape = Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(max_length=MAX_RANK)]
_Path = Annotated[tuple[str | int, ...], msgspec.Meta(max_length=MAX_DEPTH)]
_Openers = Mapping[tuple[str, Any], Callable[[], Any]]


class _Box(msgspec.Struct):
    offsets: _Shape
    sizes: _Shape


class _TensorEntry(msgspec.Struct):
    properties: Annotated[tuple[Any, ...], msgspec.Meta(min_length=1)]
    size: _Shape
    chunks: list[_Box]


class _Span(msgspec.Struct):
    relative_path: str
    offset: int
    length: int
    transform_descriptors: list[str] = []


class _Index(msgspec.Struct):
    state_dict_metadata: dict[str, _TensorEntry | None]
    storage_data: dict[tuple[str, _Shape | None], _Span]
    planner_data: dict[str, _Path] | None = None


def _chunk_key(unfolder: Unfolder, node: Node, name: str) -> Any:
    attributes = unfolder.mapping(unfolder.fields(node.state).items(), name)
    return attributes["fqn"], attributes.get("offset")


_READERS = {
    **STANDARD_READERS,
    "torch.Size": first_argument,
    "torch.distributed.checkpoint.metadata.MetadataIndex": _chunk_key,
    "torch.distributed.checkpoint.metadata.BytesStorageMetadata": lambda *_: None,
}


def sniff_folder(names: Sequence[str], folder: Location) -> bool:
    return list(names) == [".metadata"] or any(name.endswith(".distcp") for name in names)


def read_folder(request: Request) -> Checkpoint:
    folder = request.location
    index = _read_indexes(folder)
    with ExitStack() as opened:
        paths = dict.fromkeys(span.relative_path for span in index.storage_data.values())
        files = {path: RankFile(open_named(folder, "The index", opened, path), request) for path in paths}
        spans = {key: _opener(files[span.relative_path], span, key[0]) for key, span in index.storage_data.items()}
        values = {name: _value(name, entry, spans, str(folder)) for name, entry in index.state_dict_metadata.items()}
        tree = _nest(values, index.planner_data or {})
        checkpoint = Checkpoint.from_tree(tree, str(folder), format="torch-dcp", metadata=dict(SAVED_BY_TORCH))
        return replace(checkpoint, closers=(opened.pop_all().close,))


def _read_indexes(folder: Location) -> _Index:
    """The folder's index. Ranks that saved without talking to each other have one each, with their own chunks."""
    names = sorted(filter(_INDEX.fullmatch, folder.names()), key=natural_key)
    if not names:
        raise FormatError(
            f"{folder} is a torch distributed checkpoint without its `.metadata` file. Either the save did not "
            "finish, or a copy left hidden files out."
        )
    merged, *others = (_read_index(folder / name) for name in ([".metadata"] if ".metadata" in names else names))
    for other in others:
        merged.storage_data = other.storage_data | merged.storage_data
        merged.planner_data = (other.planner_data or {}) | (merged.planner_data or {})
        for name, entry in other.state_dict_metadata.items():
            known = merged.state_dict_metadata.setdefault(name, entry)
            if known and entry and known is not entry:
                known.chunks += entry.chunks
    return merged


def _read_index(location: Location) -> _Index:
    file = location.open()
    try:
        return msgspec.convert(Unfolder(unpickle(file), _READERS).tree(), _Index)
    except msgspec.ValidationError as error:
        raise FormatError(f"{file.name} is damaged, or is no torch distributed index: {error}.") from error
    finally:
        file.close()


def _opener(rank: RankFile, span: _Span, name: str) -> Callable[[], Any]:
    file = rank.file
    if span.transform_descriptors:
        raise FormatError(
            f"{file.name}: {name!r} was saved through {', '.join(span.transform_descriptors)!r}, which weightport "
            "cannot undo. In torch, save it again without stream extensions."
        )
    file.require(span.offset, span.length, f"a chunk of {name!r}")
    return partial(rank.value, name, span.offset, span.length)


def _value(name: str, entry: _TensorEntry | None, spans: _Openers, where: str) -> Any:
    if entry is not None:
        return _tensor(name, entry, spans, where)
    if (name, None) not in spans:
        raise FormatError(f"{where} is damaged: its index does not say where {name!r} is. Get a fresh copy.")
    return spans[name, None]()


def _tensor(name: str, entry: _TensorEntry, spans: _Openers, where: str) -> Tensor:
    dtype = getattr(entry.properties[0], "kind", "of an unknown type")
    type = TORCH_TYPES.get(dtype)
    if type is None or type.kind == "packed":
        raise unsupported(where, f"tensor {name!r}", dtype)
    check_shape(entry.size, where, name)
    if 0 in entry.size:
        return zeros(entry.size, type)
    boxes = {box.offsets: box.sizes for box in entry.chunks}  # Several ranks may have saved the same one.
    place = f"{where} (at {name!r})"
    chunks = [(at, Chunk(spans[name, at], sizes, type, place)) for at, sizes in boxes.items() if (name, at) in spans]
    return mosaic(chunks, entry.size, where, name)


def _nest(values: Mapping[str, Any], recorded: Mapping[str, trees.TreePath]) -> Any:
    """The tree that torch flattened, or the flat names where its record of their paths is missing or unsound."""
    paths = {name: recorded.get(name, ()) for name in values}
    inner = {path[:depth] for path in paths.values() for depth in range(len(path))}
    if any(not path or trees.name_of(path) != name or path in inner for name, path in paths.items()):
        return values
    return trees.unflatten(
        (tuple(trees.ListIndex(key) if type(key) is int else key for key in path), values[name])
        for name, path in paths.items()
    )
