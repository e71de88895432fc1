"""Flax's msgpack files: one MessagePack tree whose arrays are extension values."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import msgspec
from msgspec.msgpack import Ext, encode

from weightport.core import trees
from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError
from weightport.engine.layout import Layout
from weightport.formats.binary import msgpack
from weightport.formats.common import cannot_hold, check_size
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.derived import concat
from weightport.tensors.extras import Opaque
from weightport.tensors.regions import Shape
from weightport.tensors.skeleton import with_skeleton
from weightport.tensors.strided import Stored, check_shape
from weightport.tensors.tensor import Tensor

TREE_FILE = "checkpoint"  # In the folders of T5X and of old Orbax: the tree, without its large arrays.

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_ARRAY_START = re.compile(rb"\x01\x93[\x90-\x9f]")  # The code, a list of three, and the shape.
_DESCRIPTION = re.compile(
    rb"(?:\xc7(.)|\xc8(..)|\xc9(....)|\xd8)[\x01\x03]"  # The extension's length and code.
    rb"\x93(?P<fields>%b[\xa0-\xbf][ -~]*)(?P<size>%b)" % (msgpack.SHAPE, msgpack.BINARY_HEADER),
    re.DOTALL,
)
_TUPLE = 4  # Orbax's addition.
_NOTE = ord("w")  # Our metadata. Flax passes over extension codes that it does not know.
_CHUNKED = "__msgpack_chunked_array__"
_PLACEHOLDER = "PLACEHOLDER://"
_MAX_CHUNK_BYTES = 1 << 30
_FOREIGN_LEAVES = {"weight", "w"}  # People keep torch's and Haiku's trees in these files too.


def read(file: File, request: Request) -> Checkpoint:
    unpacker = TreeUnpacker(file)
    tree = unpacker.document()
    if request.location.name == TREE_FILE and any(reference(leaf) for _, leaf in leaves(tree, file.name).values()):
        raise FormatError(f"{file.name} is only the tree of an Orbax or T5X checkpoint. Open its folder.")
    checkpoint = Checkpoint.from_tree(tree, file.name, format="flax-msgpack")
    return replace(checkpoint, metadata=unpacker.note or implied_metadata(checkpoint))


def reference(node: Any) -> str | None:
    """The name of the array that a node in a TREE_FILE stands for, if it is a placeholder or a tensorstore spec."""
    match node:
        case str() if node.startswith(_PLACEHOLDER):
            return node.removeprefix(_PLACEHOLDER)
        case {"driver": "zarr", "kvstore": dict(store)}:
            return str(node.get("path") or store.get("path")).rstrip("/")
    return None


def leaves(tree: Any, where: str) -> dict[str, tuple[trees.TreePath, Any]]:
    """A TREE_FILE's tree, flattened no further than to its references."""
    return trees.flatten(tree, lambda node: None if reference(node) else trees.plain_children(node), where)


def implied_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """The convention of a JAX tree that states none."""
    foreign = any(name.rpartition(".")[2] in _FOREIGN_LEAVES for name in checkpoint)
    return {} if foreign else {CONVENTION_KEY: "linen"}


class TreeUnpacker(msgpack.Unpacker):
    """Gives what `flax.serialization.msgpack_restore` does, with lazy tensors for arrays."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.note: dict[str, str] | None = None
        self._known: dict[bytes, tuple[int, Shape, DType | Opaque]] = {}

    def value(self, name: str, depth: int) -> Any:
        found = self.match(_DESCRIPTION)
        if found is None:
            return super().value(name, depth)
        # Models repeat a few shapes many times, so each description is parsed once.
        size, shape, type = self._known.get(found[0]) or self._describe(found, name)
        offset = self.skip(size, name)
        self.count_tensor(_ARRAY_START)
        return type if isinstance(type, Opaque) else Stored(self.file, offset, shape, type)

    def map(self, length: int, name: str, depth: int) -> Any:
        entries = super().map(length, name, depth)
        return self._unchunk(entries, name) if _CHUNKED in entries else entries

    def extension(self, code: int, length: int, name: str, depth: int) -> Any:
        if code in (_ARRAY, _SCALAR):
            self.skip(length, name)
            raise self.damaged(f"tensor {name!r} is malformed")
        if code == _TUPLE and msgpack.kind_of(int.from_bytes(self.peek(1))) == "array":
            return tuple(self.value(name, depth))
        try:
            if code == _COMPLEX:
                return complex(*msgspec.msgpack.decode(self.take(length), type=tuple[float, float]))
            if code == _NOTE:
                self.note = msgspec.msgpack.decode(self.take(length), type=dict[str, str])
                return None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.damaged(f"{name!r} is malformed: {error}") from error
        return super().extension(code, length, name, depth)

    def _describe(self, found: re.Match[bytes], name: str) -> tuple[int, Shape, DType | Opaque]:
        """The number of bytes that follow a description, their shape and their type."""
        try:
            shape, dtype = msgspec.msgpack.decode(b"\x92" + found["fields"], type=tuple[Shape, str])
        except msgspec.DecodeError as error:
            raise self.damaged(f"tensor {name!r} is malformed") from error
        size = int.from_bytes(found["size"][1:], "big")
        length = int.from_bytes(found[1] or found[2] or found[3] or b"\x10", "big")
        if 1 + len(found["fields"]) + len(found["size"]) + size != length:
            raise self.damaged(f"tensor {name!r} does not fill its place")
        if dtype in DTYPES:
            check_shape(shape, self.file.name, name)
            check_size(shape, DTYPES[dtype], size, self.file.name, name)
        elif not dtype.startswith(("str", "bytes", "datetime", "timedelta")):
            raise FormatError(f"{self.file.name}: tensor {name!r} has the unknown dtype {dtype!r}.")
        return self._known.setdefault(found[0], (size, shape, DTYPES.get(dtype) or Opaque(f"array of {dtype}")))

    def _unchunk(self, entries: dict[Any, Any], name: str) -> Tensor:
        try:
            shape, chunks = ([entries[key][str(i)] for i in range(len(entries[key]))] for key in ("shape", "chunks"))
            if all(type(size) is int and size >= 0 for size in shape):
                return concat(chunks).reshape(shape)
        except (LookupError, TypeError, AttributeError, ValueError):
            pass
        raise self.damaged(f"the chunks of tensor {name!r} do not make up its shape")


def layout(checkpoint: Checkpoint) -> Layout:
    for name, tensor in checkpoint.items():
        if tensor.raw is not tensor:
            raise cannot_hold("Flax msgpack", name, tensor)
    tree = checkpoint.tree(lazy=True)
    metadata = dict(checkpoint.metadata) if _is_exact(tree) else with_skeleton(checkpoint)
    packer = _TreePacker()
    if isinstance(tree, Tensor):
        packer.node(tree)
    elif not isinstance(tree, Mapping | list | tuple) or not tree:
        raise FormatError("Flax msgpack needs an array or a tree that is not empty.")
    else:
        packer.container(tree, note=None if not metadata or metadata == implied_metadata(checkpoint) else metadata)
    return packer.layout()


def _is_exact(node: Any) -> bool:
    """Whether the file gives this tree back unaided."""
    if isinstance(node, Tensor | complex):
        return True
    if isinstance(node, Mapping):
        return {str}.issuperset(map(type, node)) and all(map(_is_exact, node.values()))
    return msgpack.is_plain(node)


class _TreePacker(msgpack.Packer):
    def node(self, node: Any) -> None:
        if isinstance(node, Tensor):
            self._array(node)
        elif isinstance(node, Mapping | list | tuple):
            self.container(node)
        elif isinstance(node, complex):
            self.pending += encode(Ext(_COMPLEX, encode((node.real, node.imag))))
        else:
            self.pending += encode(node if msgpack.is_plain(node) else None)

    def container(self, node: Any, note: Mapping[str, str] | None = None) -> None:
        """As `flax.serialization.to_state_dict` has it: a map keyed by text."""
        children = node if isinstance(node, Mapping) else dict(enumerate(node))
        self.pending += msgpack.header("map", len(children) + bool(note))
        if note:
            # It goes under a second copy of the first key. The real value follows and replaces it, so Flax restores
            # exactly the tree; a key of our own would reach the user's model.
            self.pending += encode(str(next(iter(children)))) + encode(Ext(_NOTE, encode(note)))
        for key, child in children.items():
            self.pending += encode(str(key))
            self.node(child)

    def _array(self, tensor: Tensor) -> None:
        size = tensor.nbytes
        if size > _MAX_CHUNK_BYTES:
            flat, step = tensor.reshape(-1), _MAX_CHUNK_BYTES // tensor.type.itemsize
            chunks = [flat[start : start + step] for start in range(0, tensor.size, step)]
            self.container({_CHUNKED: True, "shape": tensor.shape, "chunks": chunks})
        else:
            self.pending += _description(tensor.shape, tensor.type.name, size)
            self.tensor(tensor, size)


@lru_cache(1024)
def _description(shape: Shape, dtype: str, size: int) -> bytes:
    fields = msgpack.header("array", 3) + encode(shape) + encode(dtype) + msgpack.header("binary", size)
    return msgpack.header("extension", len(fields) + size) + bytes([_ARRAY]) + fields
