"""MessagePack, as Flax and burn use it. The libraries for it would hold every tensor in memory at once."""

from dataclasses import dataclass
from functools import lru_cache
from struct import Struct
from typing import Any

from weightport.core.limits import MAX_DEPTH, MAX_TENSORS, check_limit
from weightport.engine.layout import Layout
from weightport.formats.binary.cursor import Cursor
from weightport.tensors.extras import Opaque
from weightport.tensors.tensor import Tensor

_MAX_NAME_LENGTH = 4096
_KEY_TYPES = (str, int, float, bytes, type(None))

# Patterns, with which a format knows a tensor that is described like an earlier one.
INTEGER = rb"(?:[\x00-\x7f\xe0-\xff]|[\xcc\xd0].|[\xcd\xd1]..|[\xce\xd2].{4}|[\xcf\xd3].{8})"
SHAPE = rb"(?:[\x90-\x9f]|\xdc..)%b{0,40}" % INTEGER
BINARY_HEADER = rb"(?:\xc4.|\xc5..|\xc6....)"

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + i: Struct(f">{code}") for i, code in enumerate("fdBHIQbhiq")}
# For each kind: the tags that hold the length themselves, then those followed by a length of 1, 2 or 4 bytes.
_HEADERS: dict[str, tuple[dict[int, int], dict[int, int]]] = {
    "map": ({n: 0x80 + n for n in range(16)}, {2: 0xDE, 4: 0xDF}),
    "array": ({n: 0x90 + n for n in range(16)}, {2: 0xDC, 4: 0xDD}),
    "text": ({n: 0xA0 + n for n in range(32)}, {1: 0xD9, 2: 0xDA, 4: 0xDB}),
    "binary": ({}, {1: 0xC4, 2: 0xC5, 4: 0xC6}),
    "extension": ({1 << n: 0xD4 + n for n in range(5)}, {1: 0xC7, 2: 0xC8, 4: 0xC9}),
}
_TAGS = {
    **{tag: (kind, length, 0) for kind, (short, _) in _HEADERS.items() for length, tag in short.items()},
    **{tag: (kind, 0, width) for kind, (_, long) in _HEADERS.items() for width, tag in long.items()},
}


@dataclass(frozen=True)
class Span:
    """Bytes that were left in the file."""

    offset: int
    size: int


def kind_of(tag: int) -> str | None:
    """What a value that starts with `tag` is, if it has a length."""
    return _TAGS[tag][0] if tag in _TAGS else None


class Unpacker(Cursor):
    """Reads values. A format overrides the method for a kind to find its tensors; `name` is the value's dotted name."""

    def document(self) -> Any:
        value = self.value("", 0)
        if self.position < self.file.size:
            raise self.damaged(f"{self.file.size - self.position:,} bytes follow its last value")
        return value

    def value(self, name: str, depth: int) -> Any:
        tag = self.byte()
        if tag in _TAGS:
            kind, length, width = _TAGS[tag]
            if width:
                length = int.from_bytes(self.take(width), "big")
            if kind == "text":
                return self.text(length)
            if kind == "extension":
                return self.extension(self.byte(), length, name, depth)
            return getattr(self, kind)(length, name, depth)
        if tag < 0x80 or tag >= 0xE0:
            return tag if tag < 0x80 else tag - 0x100
        if tag in _NUMBERS:
            return self.number(_NUMBERS[tag])
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        raise self.damaged(f"{name!r} is not MessagePack")

    def map(self, length: int, name: str, depth: int) -> Any:
        prefix = self._enter(name, depth)
        check_limit(length, MAX_TENSORS, "entries in one map", self.file.name)
        entries = {}
        for _ in self.expect(length):
            tag = self.byte()
            key = self.text(tag - 0xA0) if 0xA0 <= tag < 0xC0 else self._unusual_key(name, depth)
            entries[key] = self.value(f"{prefix}{key!s}", depth + 1)
        return entries

    def array(self, length: int, name: str, depth: int) -> Any:
        prefix = self._enter(name, depth)
        return [self.value(f"{prefix}{index}", depth + 1) for index in self.expect(length)]

    def binary(self, length: int, name: str, depth: int) -> Any:
        return self.take(length)

    def extension(self, code: int, length: int, name: str, depth: int) -> Any:
        self.skip(length)
        return Opaque(f"MessagePack extension {code}")

    def _unusual_key(self, name: str, depth: int) -> Any:
        self.position -= 1
        key = self.value(name, depth + 1)
        if not isinstance(key, _KEY_TYPES):
            raise self.damaged(f"a key in {name!r} is neither text nor a number")
        return key

    def _enter(self, name: str, depth: int) -> str:
        # A tensor's own fields lie up to three levels below its place in the tree.
        if depth - 3 > MAX_DEPTH or len(name) > _MAX_NAME_LENGTH:
            check_limit(depth - 3, MAX_DEPTH, "levels of nesting", self.file.name)
            check_limit(len(name), _MAX_NAME_LENGTH, "characters in a name", self.file.name)
        return f"{name}." if depth else ""


@lru_cache(1024)
def header(kind: str, length: int) -> bytes:
    """The shortest start of a value of this kind and length."""
    short, long = _HEADERS[kind]
    if length in short:
        return bytes([short[length]])
    width = next(width for width in long if length < 1 << 8 * width)
    return bytes([long[width]]) + length.to_bytes(width, "big")


def is_plain(value: Any) -> bool:
    """Whether MessagePack holds this leaf as it is."""
    if type(value) is int:
        return -(1 << 63) <= value < 1 << 64
    return value is None or type(value) in (bool, float, str, bytes)


class Packer:
    """Lays out a document whose tensors' bytes the engine fills in. Subclasses add the other bytes to `pending`."""

    def __init__(self) -> None:
        self.pending = bytearray()
        self._pieces: list[tuple[int, bytes]] = []
        self._tensors: list[Tensor] = []
        self._offsets: list[int] = []
        self._size = 0

    def tensor(self, tensor: Tensor, size: int) -> None:
        if size:
            self._pieces.append((self._size, bytes(self.pending)))
            offset = self._size + len(self.pending)
            self._tensors.append(tensor)
            self._offsets.append(offset)
            self._size = offset + size
            self.pending.clear()

    def layout(self) -> Layout:
        pieces = [*self._pieces, (self._size, bytes(self.pending))]
        return Layout(self._size + len(self.pending), self._tensors, self._offsets, lambda _: pieces)
