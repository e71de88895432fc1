"""A bundle: `PREFIX.index` describes the tensors, and the files `PREFIX.data-I-of-N` hold their bytes."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace

from weightport.core.dtypes import DTYPES
from weightport.core.errors import FormatError
from weightport.formats.binary import protobuf
from weightport.formats.binary.crc32c import Crc32cChecksum
from weightport.formats.binary.cursor import Cursor
from weightport.formats.binary.protobuf import Field
from weightport.formats.common import check_size, open_named
from weightport.formats.mosaic import mosaic
from weightport.formats.request import Request
from weightport.formats.tensorflow import table
from weightport.storage.files import File
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras, Opaque
from weightport.tensors.regions import Shape
from weightport.tensors.strided import check_shape, stored
from weightport.tensors.tensor import Tensor

_INDEX, _STATE, _SAVED_MODEL_INDEX = ".index", "checkpoint", "variables/variables.index"
_DATA = re.compile(r"(.*)\.data-\d{5}-of-\d{5}")
_LATEST = re.compile(rb'^model_checkpoint_path:\s*"(?:.*[/\\])?(.*)"', re.MULTILINE)
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_TYPE_NAMES = (
    "- float32 float64 int32 uint8 int16 int8 string complex64 int64 bool int8 uint8 int32 bfloat16 int16 uint16 "
    "uint16 complex128 float16 resource variant uint32 uint64 float8_e5m2 float8_e4m3fn float8_e4m3fnuz "
    "float8_e4m3b11fnuz float8_e5m2fnuz int4 uint4 int2 uint2 float4_e2m1fn"
)
_TYPES = dict(enumerate(_TYPE_NAMES.split()))
# Field numbers in BundleHeaderProto and BundleEntryProto.
_SHARD_COUNT, _ENDIANNESS = 1, 2
_NUMBERS = {1: "code", 3: "shard", 4: "offset", 5: "size", 6: "crc"}
_SHAPE, _SLICE = 2, 7

_Slice = list[tuple[int, int]]
"""A start and a length for each axis; the length of a whole axis is -1."""


@dataclass
class _Entry:
    code: int = 0
    shard: int = 0
    offset: int = 0
    size: int = 0
    crc: int = 0
    shape: Shape = ()
    slices: list[_Slice] = field(default_factory=list)


def sniff(head: bytes, file: File) -> bool:
    return table.is_table(file)


def sniff_folder(names: Sequence[str], folder: Location) -> bool:
    return bool(_prefixes(names)) or ("variables" in names and folder.child(_SAVED_MODEL_INDEX).is_file())


def _prefixes(names: Sequence[str]) -> list[str]:
    found = {match[1] for name in names if (match := _DATA.fullmatch(name))}
    return [name.removesuffix(_INDEX) for name in names if name.endswith(_INDEX) and name[: -len(_INDEX)] in found]


def read_folder(request: Request) -> Checkpoint:
    index = _choose_index(request.location)
    with closing(index.open()) as file:
        if not table.is_table(file):
            raise FormatError(f"{index} is truncated, or is no TensorFlow index. Copy it again.")
        return read(file, replace(request, location=index))


def _choose_index(folder: Location) -> Location:
    """A SavedModel's variables, the checkpoint that the file `checkpoint` calls the latest, or the only one."""
    prefixes = _prefixes(folder.names())
    if not prefixes:
        return folder.child(_SAVED_MODEL_INDEX)
    if len(prefixes) > 1 and folder.child(_STATE).is_file():
        with closing(folder.child(_STATE).open()) as file:
            latest = _LATEST.search(file.read(0, min(file.size, 1 << 16)))
        prefixes = [prefix for prefix in prefixes if latest and prefix.encode() == latest[1]] or prefixes
    if len(prefixes) > 1:
        raise FormatError(f"{folder} holds several TensorFlow checkpoints: {', '.join(prefixes[:10])}. Name one.")
    return folder.child(prefixes[0] + _INDEX)


def read(file: File, request: Request) -> Checkpoint:
    header: dict[int, int] = {}
    entries: dict[bytes, _Entry] = {}
    for key, cursor, end in table.entries(file, request.verify):
        if key:
            entries[key] = _parse_entry(cursor, end)
        else:
            header = {found.number: found.value for found in protobuf.fields(cursor, end)}
    tensors: dict[str, Tensor] = {}
    extras = Extras()
    with ExitStack() as opened:
        data = _Data(request, header, entries, opened)
        for key, entry in entries.items():
            name, type_name = key.decode(errors="backslashreplace"), _TYPES.get(entry.code)
            if key.startswith(b"\0") or name == _OBJECT_GRAPH:  # The former are slices of other entries.
                continue
            if type_name in ("string", "resource", "variant"):
                extras[name] = Opaque(f"TensorFlow {type_name}")
            else:
                tensors[name] = data.joined(key, name, entry) if entry.slices else data.tensor(name, entry)
        # The dots in `w/.ATTRIBUTES/VARIABLE_VALUE` separate nothing.
        paths = {name: (name,) for name in (*tensors, *extras)}
        return Checkpoint(tensors, "tf-bundle", extras=extras, paths=paths, closers=(opened.pop_all().close,))


def _parse_entry(cursor: Cursor, end: int) -> _Entry:
    entry = _Entry()
    for found in protobuf.fields(cursor, end):
        if found.number in _NUMBERS:
            setattr(entry, _NUMBERS[found.number], found.value)
        elif found.number == _SHAPE:
            entry.shape = tuple(axis.get(1, 0) for axis in _records(cursor, found, 2))
        elif found.number == _SLICE:
            entry.slices.append([(axis.get(1, 0), axis.get(2, -1)) for axis in _records(cursor, found, 1)])
    return entry


def _records(cursor: Cursor, message: Field, number: int) -> list[dict[int, int]]:
    """A message's repeated field of messages that hold numbers."""
    repeats = (found for found in protobuf.children(cursor, message) if found.number == number)
    return [{inner.number: inner.value for inner in protobuf.children(cursor, found)} for found in repeats]


class _Data:
    """The data files of one bundle."""

    def __init__(
        self, request: Request, header: dict[int, int], entries: dict[bytes, _Entry], opened: ExitStack
    ) -> None:
        self._index, self._verify = request.location, request.verify
        self._count, self._big_endian = header.get(_SHARD_COUNT, 0), header.get(_ENDIANNESS) == 1
        self._entries, self._opened = entries, opened
        self._files: dict[int, File] = {}

    def tensor(self, name: str, entry: _Entry) -> Tensor:
        type = DTYPES.get(_TYPES.get(entry.code, ""))
        if type is None:
            raise FormatError(f"{self._index}: tensor {name!r} has the unknown dtype {entry.code}.")
        file = self._file(entry.shard)
        check_size(entry.shape, type, entry.size, str(self._index), name)
        expected = table.unmasked(entry.crc)
        checksum = Crc32cChecksum(file, entry.offset, entry.size, name, expected) if self._verify else None
        return stored(file, name, entry.offset, entry.shape, type, checksum=checksum, big_endian=self._big_endian)

    def joined(self, key: bytes, name: str, entry: _Entry) -> Tensor:
        """A variable that was saved in slices."""
        check_shape(entry.shape, str(self._index), name)
        pieces = [
            (tuple(start for start, _ in extents), self.tensor(name, part))
            for extents in entry.slices
            if len(extents) == len(entry.shape) and (part := self._entries.get(_slice_key(key, extents)))
        ]
        return mosaic(pieces, entry.shape, str(self._index), name)

    def _file(self, shard: int) -> File:
        if shard not in self._files:
            name = f"{self._index.name.rpartition('.')[0]}.data-{shard:05}-of-{self._count:05}"
            self._files[shard] = open_named(self._index.parent, self._index, self._opened, name)
        return self._files[shard]


def _slice_key(key: bytes, extents: _Slice) -> bytes:
    """The key of one slice, in TensorFlow's order-preserving code."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + key + b"\0\1" + rank + b"".join(_ordered(number) for extent in extents for number in extent)


def _ordered(number: int) -> bytes:
    """A signed integer in n bytes, whose first n bits are flipped."""
    length = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * length) ^ ((1 << length) - 1) << 7 * length).to_bytes(length, "big")
