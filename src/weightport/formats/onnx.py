"""ONNX: the initializers of a model's graphs, inside its protobuf or in files beside it."""

import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError, NotFoundError
from weightport.core.limits import MAX_DEPTH, check_limit
from weightport.core.optional import require
from weightport.formats import protobuf
from weightport.formats.common import check_size
from weightport.formats.cursor import Cursor
from weightport.formats.protobuf import Field
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.derived import Computed
from weightport.tensors.extras import Extras, Opaque
from weightport.tensors.strided import check_shape, stored
from weightport.tensors.tensor import Tensor

# The IR version, then another of a model's fields.
_START = re.compile(rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42\x72]")

_TYPE_NAMES = (
    "- float32 uint8 int8 uint16 int16 int32 int64 string bool float16 float64 uint32 uint64 complex64 complex128 "
    "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu "
    "uint2 int2"
)
_TYPES = dict(enumerate(_TYPE_NAMES.split()))
_BIT_PACKED = {"uint4", "int4", "float4_e2m1fn", "uint2", "int2"}

# Field numbers in ModelProto, GraphProto, NodeProto, AttributeProto and TensorProto.
_IR_VERSION, _GRAPH, _OPSET, _PROPERTY = 1, 7, 8, 14
_MODEL_TEXTS = {2: "producer_name", 3: "producer_version"}
_NODE, _INITIALIZER, _SPARSE_INITIALIZER = 1, 5, 15
_OUTPUT, _OP_TYPE, _ATTRIBUTE = 2, 4, 5
_ATTRIBUTE_NAME, _VALUE, _SUBGRAPH = 1, 5, 6
_DIMS, _DATA_TYPE, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 8, 9, 13, 14
_TYPE_AND_NAME = re.compile(rb"\x10[\x01-\x1a]\x42")
# Most nodes can be passed over unparsed: these are the op types that hold graphs or a tensor.
_WITH_GRAPHS = re.compile(rb"\x22(\x02If|\x04Loop|\x04Scan)")
_WITH_TENSORS = re.compile(_WITH_GRAPHS.pattern + rb"|\x22\x08Constant")
_SMALL_NODE_BYTES = 4096
# A packed list of floats or doubles has the same bytes as raw data.
_FLOAT_LISTS = {"float32": 4, "complex64": 4, "float64": 10, "complex128": 10}


@dataclass(slots=True)
class _Initializer:
    start: int
    size: int
    name: str = ""
    shape: tuple[int, ...] = ()
    code: int = 0
    is_external: bool = False
    in_node: bool = False
    external: dict[str, str] = field(default_factory=dict)
    data: dict[int, Field | None] = field(default_factory=dict)
    """The other fields, by number; None for one that comes in pieces."""

    @property
    def is_float(self) -> bool:
        return "float" in _TYPES.get(self.code, "")


def sniff(head: bytes, file: File) -> bool:
    return _START.match(head) is not None


def read(file: File, request: Request) -> Checkpoint:
    metadata, initializers = _parse_model(Cursor(file), constants=False)
    if not any(entry.is_float for entry in initializers):  # Some exporters keep the weights in Constant nodes.
        metadata, initializers = _parse_model(Cursor(file), constants=True)
    tensors: dict[str, Tensor] = {}
    extras = Extras()
    with ExitStack() as opened:

        @cache
        def open_beside(path: str) -> File:
            location = request.location.parent / path
            if not location.is_file():
                raise NotFoundError(f"{file.name} keeps tensors in {path!r}, which is not beside it. Fetch that too.")
            data = location.open()
            opened.callback(data.close)
            return data

        for entry in initializers:
            if entry.name in tensors:
                raise FormatError(f"{file.name} is damaged: two initializers have the name {entry.name!r}.")
            if _TYPES.get(entry.code) == "string":
                extras[entry.name] = Opaque("array of strings")
            elif entry.in_node and not request.from_nodes:
                extras[entry.name] = Opaque("tensor inside a node: read it with from_nodes=True (--from-nodes)")
            else:
                tensors[entry.name] = _tensor(entry, file, open_beside)
        return Checkpoint(tensors, "onnx", metadata, extras, closers=(opened.pop_all().close,))


def _parse_model(cursor: Cursor, constants: bool) -> tuple[dict[str, str], list[_Initializer]]:
    metadata: dict[str, str] = {}
    initializers: list[_Initializer] = []
    seen: dict[int, int] = {}
    for found in protobuf.fields(cursor, cursor.file.size):
        cursor.admit(1)
        seen[found.number] = found.value
        if found.number == _GRAPH:
            initializers += _parse_graph(cursor, found, constants, depth=0)
        elif found.number == _PROPERTY:
            metadata |= _parse_pair(cursor, found)
        elif found.number in _MODEL_TEXTS and found.value:
            metadata[_MODEL_TEXTS[found.number]] = protobuf.text(cursor, found)
    # A protobuf cut between two fields is still well formed.
    if _GRAPH not in seen or (seen[_IR_VERSION] >= 3 and _OPSET not in seen):
        raise FormatError(f"{cursor.file.name} is truncated: the model lacks its graph or its opset. Copy it again.")
    return metadata, initializers


def _parse_graph(cursor: Cursor, graph: Field, constants: bool, depth: int) -> list[_Initializer]:
    check_limit(depth, MAX_DEPTH, "levels of nesting", cursor.file.name)
    initializers, wanted = [], _WITH_TENSORS if constants else _WITH_GRAPHS
    for found in protobuf.children(cursor, graph):
        cursor.admit(1)
        if found.number == _INITIALIZER:
            initializers.append(_parse_initializer(cursor, found))
            cursor.count_tensor(_TYPE_AND_NAME)
        elif found.number == _NODE and (found.value > _SMALL_NODE_BYTES or wanted.search(cursor.peek(found.value))):
            initializers += _parse_node(cursor, found, constants, depth)
        elif found.number == _SPARSE_INITIALIZER:
            raise FormatError(f"{cursor.file.name} holds sparse tensors, which we do not read. Export it dense.")
    return initializers


def _parse_node(cursor: Cursor, node: Field, constants: bool, depth: int) -> list[_Initializer]:
    """A constant has the name of its output. Subgraphs may reuse names, so theirs start `output.attribute.`."""
    texts: dict[int, str] = {}
    entries: list[_Initializer] = []
    for found in protobuf.children(cursor, node):
        cursor.admit(1)
        if found.number in (_OUTPUT, _OP_TYPE):
            texts.setdefault(found.number, protobuf.text(cursor, found))
        elif found.number == _ATTRIBUTE:
            name = texts.get(_OUTPUT, "")
            for part in protobuf.children(cursor, found):
                if part.number == _ATTRIBUTE_NAME:
                    name += f".{protobuf.text(cursor, part)}"
                elif part.number == _SUBGRAPH:
                    inner = _parse_graph(cursor, part, constants, depth + 1)
                    entries += [replace(entry, name=f"{name}.{entry.name}") for entry in inner]
                elif part.number == _VALUE and constants and texts.get(_OP_TYPE) == "Constant":
                    constant = replace(_parse_initializer(cursor, part), name=texts.get(_OUTPUT, ""))
                    entries += [constant] * constant.is_float
    return [replace(entry, in_node=True) for entry in entries]


def _parse_initializer(cursor: Cursor, message: Field) -> _Initializer:
    entry = _Initializer(cursor.position, message.value)
    dims: list[int] = []
    for found in protobuf.children(cursor, message):
        if found.number == _DIMS:
            cursor.admit(1)
            dims += protobuf.integers(cursor, found)
        elif found.number == _DATA_TYPE:
            entry.code = found.value
        elif found.number == _NAME:
            entry.name = protobuf.text(cursor, found)
        elif found.number == _EXTERNAL_DATA:
            entry.external |= _parse_pair(cursor, found)
        elif found.number == _DATA_LOCATION:
            entry.is_external = found.value == 1
        else:
            entry.data[found.number] = None if found.number in entry.data else found
    entry.shape = tuple(dims)
    return entry


def _parse_pair(cursor: Cursor, message: Field) -> dict[str, str]:
    texts = {found.number: protobuf.text(cursor, found) for found in protobuf.children(cursor, message)}
    return {texts.get(1, ""): texts.get(2, "")}


def _tensor(entry: _Initializer, file: File, open_beside: Callable[[str], File]) -> Tensor:
    name, shape, type = entry.name, entry.shape, DTYPES.get(_TYPES.get(entry.code, ""))
    if type is None:
        raise FormatError(f"{file.name}: tensor {name!r} has the unknown data type {entry.code}.")
    check_shape(shape, file.name, name)
    inline = entry.data.get(_RAW_DATA if _RAW_DATA in entry.data else _FLOAT_LISTS.get(type.name, 0))
    if entry.is_external:
        home = open_beside(entry.external.get("location", ""))
        offset, size = _external_range(entry, home)
    elif inline and inline.end:
        home, offset, size = file, inline.end - inline.value, inline.value
    else:
        return _decoded(entry, type, file)
    if type.name in _BIT_PACKED:
        return _decoded(entry, type, file, stored(home, name, offset, (size,), DTYPES["uint8"]))
    home.require(offset, size, f"tensor {name!r}")
    check_size(shape, type, size, home.name, name)
    return stored(home, name, offset, shape, type)


def _external_range(entry: _Initializer, home: File) -> tuple[int, int]:
    """Without a length, the data runs to the end of its file."""
    try:
        offset = int(entry.external.get("offset", 0))
        return offset, int(entry.external.get("length", 0)) or (home.size - offset if prod(entry.shape) else 0)
    except ValueError as error:
        raise FormatError(f"The place of tensor {entry.name!r} in {home.name} is malformed: {error}.") from error


def _decoded(entry: _Initializer, type: DType, file: File, *raw: Tensor) -> Tensor:
    message = stored(file, entry.name, entry.start, (entry.size,), DTYPES["uint8"])
    return _Decoded(partial(_decode, file.name, entry.name, prod(entry.shape)), [message, *raw], entry.shape, type)


class _Decoded(Computed):
    """Values that ONNX keeps as varints, or several to a byte. Only decoding them shows whether they are all there."""

    __slots__ = ()

    @property
    def fallible(self) -> bool:
        return True


def _decode(where: str, name: str, count: int, message: np.ndarray, raw: np.ndarray | None = None) -> np.ndarray:
    onnx = require("onnx", extra="onnx", purpose=f"Tensor {name!r} of {where}")
    try:
        proto = onnx.TensorProto.FromString(message.tobytes())
        proto.data_location = onnx.TensorProto.DEFAULT  # The library is to open no file.
        if raw is not None:
            proto.raw_data = raw.tobytes()
        return onnx.numpy_helper.to_array(proto).reshape(count)
    except Exception as error:  # Protobuf's and NumPy's errors share no other base.
        raise FormatError(f"{where} is damaged: tensor {name!r} cannot be decoded: {error}.") from error
