"""burn's named records (`.mpk`): a module's fields as a MessagePack tree, with nil for each constant."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec.msgpack import encode

from weightport.core import trees
from weightport.core.errors import FormatError
from weightport.engine.layout import Layout
from weightport.formats.binary import msgpack
from weightport.formats.burn import parameters
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.regions import Shape
from weightport.tensors.skeleton import with_skeleton
from weightport.tensors.strided import Stored
from weightport.tensors.tensor import Tensor

_RECORDER = re.compile(rb"burn_core::record::\w+::(\w+)Recorder")
_NAMED = b"\x83\xa8metadata"
_OURS = "weightport"  # Both the version that we state and the key of our metadata. burn reads neither.
_SETTINGS = "burn_core::record::settings::FullPrecisionSettings"
_METADATA = {
    "float": "f32",
    "int": "i32",
    "format": f"burn_core::record::file::NamedMpkFileRecorder<{_SETTINGS}>",
    "version": _OURS,
    "settings": "FullPrecisionSettings",
}
_ID = re.compile(r"[0-9a-v]{13}")
_ID_DIGITS = "0123456789abcdefghijklmnopqrstuv"
_ID_DIGIT_PAIRS = [first + second for first in _ID_DIGITS for second in _ID_DIGITS]
# What stands before and after the bytes of a parameter, as burn orders its fields.
_ID_FIELD, _BYTES_FIELD = b"\x82\xa2id\xad", b"\xa5param\x83\xa5bytes"
_BEFORE_BYTES = re.compile(rb"%b([0-9a-v]{13})%b(%b)" % (_ID_FIELD, _BYTES_FIELD, msgpack.BINARY_HEADER), re.DOTALL)
_AFTER_BYTES = re.compile(rb"\xa5shape%b\xa5dtype(?:\xa2\w\w|\xa3\w{3}|\xa4\w{4})" % msgpack.SHAPE, re.DOTALL)
_TENSOR_START = re.compile(rb"\x83\xa5bytes")
_POSITION = re.compile(r"0|[1-9][0-9]{0,4}")
_MAX_TENSOR_BYTES = (1 << 32) - 1


def read(file: File, request: Request) -> Checkpoint:
    head = file.read(0, min(file.size, 160))
    if not head.startswith(_NAMED):
        recorder = found[1].decode() if (found := _RECORDER.search(head)) else ""
        encoding = "bincode, which holds no field names" if recorder.startswith("Bin") else "an encoding we do not read"
        raise FormatError(
            f"{file.name} was written by burn's {recorder}Recorder in {encoding}. "
            "Load it in burn and save it as .bpk, or with NamedMpkFileRecorder."
        )
    unpacker = _RecordUnpacker(file)
    match unpacker.document():
        case {"metadata": {"version": str(version)} as stated, "item": item}:
            ours = stated.get(_OURS, {})
        case _:
            raise unpacker.damaged("the record has no metadata or no item")
    if not isinstance(ours, dict) or not all(isinstance(text, str) for pair in ours.items() for text in pair):
        raise unpacker.damaged("its metadata is malformed")
    metadata = ours if version == _OURS else {CONVENTION_KEY: "burn", "version": version}
    metadata |= parameters.ids_as_metadata(unpacker.ids)
    return Checkpoint.from_tree(item, file.name, format="burn", metadata=metadata)


class _RecordUnpacker(msgpack.Unpacker):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.ids: dict[str, int] = {}
        self._known: dict[tuple[int, bytes], Stored] = {}

    def value(self, name: str, depth: int) -> Any:
        """Models repeat a few shapes many times, so a parameter that is described like an earlier one is not parsed."""
        start = self.position
        before = self.match(_BEFORE_BYTES)
        if before is None:
            return super().value(name, depth)
        size, short_name = int.from_bytes(before[2][1:], "big"), _tensor_name(name)
        offset = self.skip(size, short_name)
        after = self.match(_AFTER_BYTES)
        if after and (twin := self._known.get((size, after[0]))) is not None:
            self.count_tensor(_TENSOR_START)
            self.ids[short_name] = _decode_id(before[1])
            return Stored(self.file, offset, twin.shape, twin.type)
        end = self.position
        self.seek(start)
        tensor = super().value(name, depth)
        if after and type(tensor) is Stored and self.position == end:
            self._known[size, after[0]] = tensor
        return tensor

    def binary(self, length: int, name: str, depth: int) -> Any:
        if not name.endswith(".bytes"):
            return self.take(length)
        return msgpack.Span(self.skip(length, _tensor_name(name.removesuffix(".bytes").removesuffix(".param"))), length)

    def map(self, length: int, name: str, depth: int) -> Any:
        entries = super().map(length, name, depth)
        match entries:
            case {"bytes": msgpack.Span(offset, size), "shape": list(shape), "dtype": code}:
                if not all(type(size) is int for size in shape):
                    raise self.damaged(f"the shape of tensor {_tensor_name(name)!r} is malformed")
                self.count_tensor(_TENSOR_START)
                owner = _tensor_name(name.removesuffix(".param"))
                return parameters.tensor_at(self.file, owner, offset, size, tuple(shape), code)
            case {"bytes": msgpack.Span(offset, size)}:
                return {**entries, "bytes": bytes(self.file.read(offset, size))}
            case {"id": str(id), "param": Tensor() as tensor}:
                if _ID.fullmatch(id):
                    self.ids[_tensor_name(name)] = _decode_id(id)
                return tensor
            case {"id": str(), "param": {"value": _}}:
                raise FormatError(
                    f"{self.file.name} holds {_tensor_name(name)!r} as burn before 0.14 did, which we do not read. "
                    "Load it in burn 0.14 with the feature record-backward-compat, and save it again."
                )
            case {"id": str(), "param": dict()}:
                raise self.damaged(f"tensor {_tensor_name(name)!r} is malformed")
        return entries


def _tensor_name(name: str) -> str:
    """A value's name without the record's own field, `item`."""
    return name.partition(".")[2]


def _decode_id(digits: str | bytes) -> int:
    """An id is its little-endian bytes in base32hex, with one bit to spare. Python's base64 takes ten times as long."""
    return int.from_bytes((int(digits, 32) >> 1).to_bytes(8, "big"), "little")


def _encode_id(id: int) -> bytes:
    bits = int.from_bytes(id.to_bytes(8, "little"), "big") << 1
    pairs = [_ID_DIGIT_PAIRS[bits >> shift & 0x3FF] for shift in (50, 40, 30, 20, 10, 0)]
    return (_ID_DIGITS[bits >> 60] + "".join(pairs)).encode()


def layout(checkpoint: Checkpoint) -> Layout:
    tree = checkpoint.tree(lazy=True)
    fields = _fields(tree)
    metadata = dict(checkpoint.metadata) if fields == tree else with_skeleton(checkpoint)
    packer = _RecordPacker(parameters.pop_ids(metadata), metadata)
    packer.pending += _NAMED + encode({**_METADATA, _OURS: metadata} if metadata else _METADATA) + encode("item")
    packer.node(fields, "")
    packer.pending += encode("_b") + encode([])
    return packer.layout()


def _fields(tree: Any) -> Any:
    """A tree as Rust has it: a dot in a key starts a struct, and numbered children are a Vec."""
    leaves = trees.flatten(tree)
    paths = trees.split_names(leaves)
    return _containers(trees.unflatten((paths[name], leaf) for name, (_, leaf) in leaves.items()))


def _containers(node: Any) -> Any:
    if isinstance(node, Tensor):
        return node
    if isinstance(node, list | tuple):  # Only an empty one is still left as a leaf.
        return []
    if not isinstance(node, Mapping):
        return node if msgpack.is_plain(node) else None
    children = {key: _containers(child) for key, child in node.items()}
    if children and all(map(_POSITION.fullmatch, children)):
        # A gap is a module without parameters, whose record is nil.
        return [children.get(str(position)) for position in range(max(map(int, children)) + 1)]
    return {**children, **_convolution_constants(children)}


def _convolution_constants(fields: Mapping[str, Any]) -> dict[str, Any]:
    """burn 0.20 loads no convolution without a nil for each number in its settings, and ignores any too many."""
    weight = fields.get("weight")
    if not isinstance(weight, Tensor) or not 3 <= weight.ndim <= 5 or not fields.keys() <= {"weight", "bias"}:
        return {}
    per_axis = None if weight.ndim == 3 else [None] * (weight.ndim - 2)
    settings = dict.fromkeys(("stride", "kernel_size", "dilation", "padding", "padding_out"), per_axis)
    return {**settings, "groups": None, "channels": [None, None]}


class _RecordPacker(msgpack.Packer):
    def __init__(self, ids: Mapping[str, int], metadata: Mapping[str, str]) -> None:
        super().__init__()
        self._ids, self._metadata = ids, metadata
        self._known: dict[tuple[Shape, str], tuple[bytes, bytes]] = {}

    def node(self, node: Any, prefix: str) -> None:
        """`prefix` is the node's name, with a dot after it."""
        if isinstance(node, Tensor):
            self._parameter(prefix[:-1], node)
        elif isinstance(node, dict):
            self.pending += msgpack.header("map", len(node))
            for key, child in node.items():
                self.pending += encode(key)
                self.node(child, f"{prefix}{key}.")
        elif isinstance(node, list):
            self.pending += msgpack.header("array", len(node))
            for index, child in enumerate(node):
                self.node(child, f"{prefix}{index}.")
        else:
            self.pending += encode(node)

    def _parameter(self, name: str, tensor: Tensor) -> None:
        before, after = self._known.get((tensor.shape, tensor.type.name)) or self._describe(name, tensor)
        self.pending += _ID_FIELD + _encode_id(self._ids.get(name, parameters.default_id(name))) + before
        self.tensor(tensor, tensor.nbytes)
        self.pending += after

    def _describe(self, name: str, tensor: Tensor) -> tuple[bytes, bytes]:
        """What stands between a parameter's id and its bytes, and what follows them."""
        code = parameters.dtype_code(name, tensor, self._metadata)
        if tensor.nbytes > _MAX_TENSOR_BYTES:
            raise FormatError(f"A tensor in an .mpk file has under 4 GiB, but {name!r} is larger. Write .bpk instead.")
        before = _BYTES_FIELD + msgpack.header("binary", tensor.nbytes)
        after = b"".join(map(encode, ("shape", tensor.shape, "dtype", code)))
        return self._known.setdefault((tensor.shape, tensor.type.name), (before, after))
