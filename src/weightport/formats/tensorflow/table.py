"""A bundle's `.index` file: a LevelDB table of sorted keys, in checksummed blocks."""

from collections.abc import Iterator

from weightport.core.errors import ChecksumError, FormatError
from weightport.core.limits import MAX_HEADER_BYTES, check_limit
from weightport.formats.binary.crc32c import crc32c
from weightport.formats.binary.cursor import Cursor
from weightport.storage.files import File, MemoryFile

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_MAX_KEY_BYTES = 4096
_SNAPPY = 1


def is_table(file: File) -> bool:
    return file.size >= _FOOTER_BYTES and file.read(file.size - len(_MAGIC), len(_MAGIC)) == _MAGIC


def unmasked(crc: int) -> int:
    """LevelDB rotates and shifts the CRCs that it stores."""
    crc = crc - 0xA282EAD8 & 0xFFFFFFFF
    return (crc >> 17 | crc << 15) & 0xFFFFFFFF


def entries(file: File, verify: bool) -> Iterator[tuple[bytes, Cursor, int]]:
    """Each key, with a cursor at its value and the position where that ends."""
    check_limit(file.size, MAX_HEADER_BYTES, "bytes of index", file.name)
    cursor = Cursor(file, file.size - _FOOTER_BYTES)
    *_, offset, size = (cursor.varint() for _ in range(4))
    handles = [(block.varint(), block.varint()) for _, block, _ in _records(_block(file, offset, size, verify), cursor)]
    end = 0
    for offset, size in handles:
        if offset < end:
            raise FormatError(f"{file.name} is damaged: its blocks overlap.")
        end = offset + size
        yield from _records(_block(file, offset, size, verify), cursor)


def _block(file: File, offset: int, size: int, verify: bool) -> Cursor:
    data = file.read(offset, size + 5)
    if verify and crc32c(memoryview(data)[:-4]) != unmasked(int.from_bytes(data[-4:], "little")):
        raise ChecksumError(
            f"{file.name}: checksum mismatch in the index: the file was damaged after it was written. "
            "Get a fresh copy, or read it as it is with verify=False (--no-verify)."
        )
    if data[size] > _SNAPPY:
        raise FormatError(f"{file.name} is damaged: a block has the unknown compression {data[size]}.")
    data = _unsnappy(Cursor(MemoryFile(data[:size], file.name))) if data[size] else data[:size]
    restarts = int.from_bytes(data[-4:], "little")
    return Cursor(MemoryFile(data[: -4 * (restarts + 1)], file.name))


def _unsnappy(source: Cursor) -> bytearray:
    """Snappy: a size, then literal bytes and copies of earlier ones."""
    size, plain = source.varint(), bytearray()
    check_limit(size, MAX_HEADER_BYTES, "bytes of index", source.file.name)
    while len(plain) < size:
        length, kind = divmod(source.byte(), 4)
        if kind == 0:
            plain += source.take(1 + (length if length < 60 else int.from_bytes(source.take(length - 59), "little")))
            continue
        if kind == 1:
            length, back = 4 + length % 8, length // 8 * 256 + source.byte()
        else:
            length, back = length + 1, int.from_bytes(source.take(2 * (kind - 1)), "little")
        if not 0 < back <= len(plain):
            raise source.damaged("a compressed block is malformed")
        plain += (plain[len(plain) - back : len(plain) - back + length] * (length // back + 1))[:length]
    return plain


def _records(block: Cursor, counter: Cursor) -> Iterator[tuple[bytes, Cursor, int]]:
    key = b""
    while block.position < block.file.size:
        counter.admit(2)
        kept, added, size = block.varint(), block.varint(), block.varint()
        check_limit(kept + added, _MAX_KEY_BYTES, "bytes in a name", block.file.name)
        key = key[:kept] + block.take(added)
        end = block.position + size
        block.file.require(block.position, size, "its index")
        yield key, block, end
        block.position = end
