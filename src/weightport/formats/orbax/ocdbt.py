"""The index of an OCDBT store: a B+tree whose nodes are tables, stored a column at a time.

tensorstore reads these too, but only gives out whole values, and one value can be a tensor of gigabytes.
"""

from types import ModuleType

from weightport.core.errors import ChecksumError, FormatError
from weightport.core.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from weightport.core.optional import require
from weightport.formats.binary.crc32c import crc32c
from weightport.formats.binary.cursor import Cursor
from weightport.formats.orbax.stores import Place, Store, Value
from weightport.storage.files import File, MemoryFile

MANIFEST = "manifest.ocdbt"
_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"
_ABSENT = (1 << 64) - 1
_MAX_KEYS = 4 * MAX_TENSORS  # An array has one key for its description and one for each chunk.
_MAX_KEY_BYTES = 4096

_Files = list[tuple[str, str]]


def zstandard() -> ModuleType:
    return require("zstandard", extra="orbax", purpose="An Orbax checkpoint")


def read_index(store: Store) -> dict[str, Value]:
    """Every key of the store's latest version."""
    manifest = _Table(store.open_value(Place(MANIFEST), MANIFEST), _MANIFEST_MAGIC)
    manifest.skip_config()
    files = manifest.files("")
    count = manifest.count()
    manifest.column(count)  # Generations, ascending.
    heights = manifest.take(count)
    roots = manifest.references(count, files)
    index: dict[str, Value] = {}
    if roots and roots[-1][1].offset != _ABSENT:
        _read_node(store, *roots[-1], heights[-1], b"", index)
    return index


def _read_node(store: Store, base: str, place: Place, height: int, prefix: bytes, index: dict[str, Value]) -> None:
    node = _Table(store.open_value(place, "a node of its index"), _NODE_MAGIC)
    if node.byte() != height:
        raise node.damaged("a node is at the wrong height")
    files, count = node.files(base), node.count()
    keys, shared_lengths = node.texts(count, with_lengths=height > 0)
    if not keys:
        raise node.damaged("a node is empty")
    if height:
        children = node.references(count, files)
        for key, shared, child in zip(keys, shared_lengths, children, strict=True):
            _read_node(store, *child, height - 1, prefix + key[:shared], index)
        return
    expected = len(index) + count
    check_limit(expected, _MAX_KEYS, "chunks", str(store.folder))
    for key, value in zip(keys, node.values(count, files), strict=True):
        index[(prefix + key).decode(errors="backslashreplace")] = value
    if len(index) != expected:  # Also what stops nodes that all point to one child.
        raise node.damaged("a key occurs twice")


class _Table(Cursor):
    """A manifest or a node, checked and decompressed."""

    def __init__(self, file: File, magic: bytes) -> None:
        check_limit(file.size, MAX_HEADER_BYTES, "bytes of index", file.name)
        data = bytes(file.read(0, file.size))
        if not data.startswith(magic) or int.from_bytes(data[4:12], "little") != len(data) or len(data) < 18:
            raise FormatError(f"{file.name} is truncated or damaged. Copy the whole folder again.")
        if crc32c(memoryview(data)[:-4]) != int.from_bytes(data[-4:], "little"):
            raise ChecksumError(f"{file.name}: checksum mismatch: it was damaged after it was written. Copy it again.")
        version, compression, body = data[12], data[13], data[14:-4]
        if version or compression > 1:
            raise FormatError(f"{file.name} is in a newer version of OCDBT. Upgrade weightport.")
        body = _decompress(body, file.name) if compression else body
        super().__init__(MemoryFile(body, file.name), max_values=_MAX_KEYS)

    def skip_config(self) -> None:
        self.skip(16)  # The store's UUID.
        kind, _, _, _, compression = self.varint(), self.varint(), self.varint(), self.byte(), self.varint()
        if kind:
            raise FormatError(f"{self.file.name} keeps its versions in numbered files, which Orbax never writes.")
        self.skip(4 if compression else 0)

    def count(self) -> int:
        return len(self.expect(self.varint()))

    def column(self, count: int) -> list[int]:
        return [self.varint() for _ in range(count)]

    def texts(self, count: int, with_lengths: bool) -> tuple[list[bytes], list[int]]:
        """Texts that each start with a part of the one before; some tables give each a further length."""
        kept, added = [0, *self.column(count - 1)], self.column(count)
        lengths = self.column(count) if with_lengths else []
        check_limit(max(kept) + max(added, default=0), _MAX_KEY_BYTES, "bytes in a key", self.file.name)
        texts, text = [], b""
        for keep, add in zip(kept, added, strict=False):
            text = text[:keep] + self.take(add)
            texts.append(text)
        return texts, lengths

    def files(self, base: str) -> _Files:
        """For each data file, the base of the paths that its own nodes name, and its path."""
        paths, base_lengths = self.texts(self.count(), with_lengths=True)
        return [
            (base + path[:length].decode(errors="replace"), base + path.decode(errors="replace"))
            for path, length in zip(paths, base_lengths, strict=True)
        ]

    def references(self, count: int, files: _Files, sizes: list[int] | None = None) -> list[tuple[str, Place]]:
        """Places in data files, each with its file's base. The sizes follow, unless they came earlier."""
        numbers, offsets = self.column(count), self.column(count)
        if max(numbers, default=-1) >= len(files):
            raise self.damaged("an entry names no data file")
        rows = zip(map(files.__getitem__, numbers), offsets, sizes or self.column(count), strict=True)
        return [(base, Place(path, offset, size)) for (base, path), offset, size in rows]

    def values(self, count: int, files: _Files) -> list[Value]:
        rows = list(zip(self.column(count), self.take(count), strict=True))
        sizes = [size for size, is_outside in rows if is_outside]
        places = (place for _, place in self.references(len(sizes), files, sizes))
        return [next(places) if is_outside else self.take(size) for size, is_outside in rows]


def _decompress(data: bytes, where: str) -> bytes:
    zstd = zstandard()
    try:
        stream = zstd.ZstdDecompressor().stream_reader(data)
        body = bytearray()
        while piece := stream.read(1 << 18):
            body += piece
            check_limit(len(body), MAX_HEADER_BYTES, "bytes of index", where)
    except zstd.ZstdError as error:
        raise FormatError(f"{where} is damaged: {error}. Copy the whole folder again.") from error
    return bytes(body)
