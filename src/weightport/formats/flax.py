"""Flax's msgpack files: one MessagePack tree whose arrays are extension values."""

import re
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import msgspec

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_DEPTH
from weightport.engine.layout import Layout
from weightport.formats import msgpack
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

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_ARRAY_START = re.compile(rb"\x01\x93[\x90-\x9f]")  # The code, a list of three, and the shape.
_TUPLE = 4  # Orbax's addition.
_NOTE = ord("w")  # Our metadata. Flax passes over extension codes that it does not know.
_CHUNKED = "__msgpack_chunked_array__"
_MAX_CHUNK_BYTES = 1 << 30
_FOREIGN_LEAVES = {"weight", "w"}  # People keep torch's and Haiku's trees in these files too.


def sniff(head: bytes, file: File) -> bool:
    kind = msgpack.kind_of(head[0]) if len(head) > 2 else None
    if kind == "extension":
        return any(bytes([code, 0x93]) in head[1:7] for code in (_ARRAY, _SCALAR))
    if kind == "array":
        return _ARRAY_START.search(head) is not None
    if kind != "map" or head[0] == 0x80:  # An empty map is also how a pickle starts.
        return False
    first_key = head[{0xDE: 3, 0xDF: 5}.get(head[0], 1) :][:1]
    return any(tag < 0x40 or msgpack.kind_of(tag) == "text" for tag in first_key)


def read(file: File, request: Request) -> Checkpoint:
    unpacker = TreeUnpacker(file)
    tree = unpacker.document()
    checkpoint = Checkpoint.from_tree(tree, file.name, format="flax-msgpack")
    return replace(checkpoint, metadata=unpacker.note or implied_metadata(checkpoint))


def implied_metadata(checkpoint: Checkpoint) -> dict[str, str]:
    """The convention of a JAX tree that states none."""
    foreign = any(name.rpartition(".")[2] in _FOREIGN_LEAVES for name in checkpoint)
    return {} if foreign else {CONVENTION_KEY: "linen"}


class TreeUnpacker(msgpack.Unpacker):
    """Gives what `flax.serialization.msgpack_restore` does, with lazy tensors for arrays."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.note: dict[str, str] | None = None
        self._known: dict[int, tuple[bytes, Shape, DType]] = {}

    def map(self, length: int, name: str, depth: int) -> Any:
        entries = super().map(length, name, depth)
        return self._unchunk(entries, name) if _CHUNKED in entries else entries

    def extension(self, code: int, length: int, name: str, depth: int) -> Any:
        if code in (_ARRAY, _SCALAR):
            return self._array(length, name, depth)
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

    def _array(self, length: int, name: str, depth: int) -> Tensor | Opaque:
        start = self.position
        self.count_tensor(_ARRAY_START)
        self.file.require(start, length, f"tensor {name!r}")
        # Models repeat a few shapes many times, so the last description of this length usually fits again.
        if length not in self._known or self.peek(len(self._known[length][0])) != self._known[length][0]:
            description = self.peek(min(length, 512))
            shape, dtype, size = self._describe(name, depth + 1)
            if self.position + size != start + length:
                raise self.damaged(f"tensor {name!r} does not fill its place")
            if dtype not in DTYPES:
                if not dtype.startswith(("str", "bytes", "datetime", "timedelta")):
                    raise FormatError(f"{self.file.name}: tensor {name!r} has the unknown dtype {dtype!r}.")
                self.skip(size)
                return Opaque(f"array of {dtype}")
            check_shape(shape, self.file.name, name)
            check_size(shape, DTYPES[dtype], size, self.file.name, name)
            self._known[length] = (description[: length - size], shape, DTYPES[dtype])
        description, shape, type = self._known[length]
        self.position = start + length
        return Stored(self.file, start + length - prod(shape) * type.itemsize, shape, type)

    def _describe(self, name: str, depth: int) -> tuple[Shape, str, int]:
        """The shape, the dtype's name and the number of bytes that follow."""
        if self.byte() == 0x93 and depth <= MAX_DEPTH + 4:
            shape, dtype, tag = self.value(name, depth), self.value(name, depth), self.byte()
            if _is_shape(shape) and isinstance(dtype, str) and msgpack.kind_of(tag) == "binary":
                return tuple(shape), dtype, int.from_bytes(self.take(1 << tag - 0xC4), "big")
        raise self.damaged(f"tensor {name!r} is malformed")

    def _unchunk(self, entries: dict[Any, Any], name: str) -> Tensor:
        try:
            shape, chunks = ([entries[key][str(i)] for i in range(len(entries[key]))] for key in ("shape", "chunks"))
            if _is_shape(shape) and min(shape, default=0) >= 0:
                return concat(chunks).reshape(shape)
        except (LookupError, TypeError, AttributeError, ValueError):
            pass
        raise self.damaged(f"the chunks of tensor {name!r} do not make up its shape")


def _is_shape(value: Any) -> bool:
    return isinstance(value, list) and all(type(size) is int for size in value)


def layout(checkpoint: Checkpoint) -> Layout:
    for name, tensor in checkpoint.items():
        if tensor.raw is not tensor:
            raise cannot_hold("Flax msgpack", name, tensor)
    tree = checkpoint.tree(lazy=True)
    state = _state_dict(tree)
    metadata = dict(checkpoint.metadata) if _is_exact(tree) else with_skeleton(checkpoint)
    packer = _TreePacker()
    if isinstance(state, Tensor):
        packer.node(state)
    elif not isinstance(state, dict) or not state:
        raise FormatError("Flax msgpack needs an array or a tree that is not empty.")
    elif metadata in ({}, implied_metadata(checkpoint)):
        packer.node(state)
    else:
        # The note goes under a second copy of the first key. The real value follows and replaces it, so Flax restores
        # exactly the tree; a key of our own would reach the user's model.
        packer.raw(msgpack.header("map", len(state) + 1))
        packer.plain(next(iter(state)))
        packer.plain(msgspec.msgpack.Ext(_NOTE, msgspec.msgpack.encode(metadata)))
        packer.entries(state)
    return packer.layout()


def _state_dict(node: Any) -> Any:
    """A tree as `flax.serialization.to_state_dict` gives it: only dicts, keyed by text."""
    if isinstance(node, Mapping):
        return {str(key): _state_dict(child) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return {str(index): _state_dict(child) for index, child in enumerate(node)}
    return node


def _is_exact(node: Any) -> bool:
    """Whether the file gives this tree back unaided."""
    if isinstance(node, Mapping):
        return all(type(key) is str and _is_exact(child) for key, child in node.items())
    return isinstance(node, Tensor | complex) or msgpack.is_plain(node)


class _TreePacker(msgpack.Packer):
    def node(self, node: Any) -> None:
        if isinstance(node, Tensor) and node.nbytes > _MAX_CHUNK_BYTES:
            flat, step = node.reshape(-1), _MAX_CHUNK_BYTES // node.type.itemsize
            chunks = [flat[start : start + step] for start in range(0, node.size, step)]
            node = _state_dict({_CHUNKED: True, "shape": node.shape, "chunks": chunks})
        if isinstance(node, Tensor):
            self._array(node)
        elif isinstance(node, dict):
            self.raw(msgpack.header("map", len(node)))
            self.entries(node)
        elif isinstance(node, complex):
            self.plain(msgspec.msgpack.Ext(_COMPLEX, msgspec.msgpack.encode((node.real, node.imag))))
        else:
            self.plain(node if msgpack.is_plain(node) else None)

    def entries(self, node: dict[str, Any]) -> None:
        for key, child in node.items():
            self.plain(key)
            self.node(child)

    def _array(self, tensor: Tensor) -> None:
        fields = msgspec.msgpack.encode((tensor.shape, tensor.type.name))[1:]
        description = msgpack.header("array", 3) + fields + msgpack.header("binary", tensor.nbytes)
        self.raw(msgpack.header("extension", len(description) + tensor.nbytes) + bytes([_ARRAY]) + description)
        self.tensor(tensor)
