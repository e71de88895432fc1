"""Finding the members of a zip file. Everything that the file claims is checked here."""

import struct
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from weightport.formats.zip import records
from weightport.formats.zip.records import CENTRAL, END, END64, EXTRA, LOCAL, LOCATOR, MAX_16, MAX_32
from weightport.storage.files import File

_MAX_MEMBERS = MAX_TENSORS + 100
_MAX_DEFLATE_RATIO = 1032  # The best that the method can do.


class Member(NamedTuple):
    """`size` bytes, kept as the `stored_size` bytes at `start`."""

    name: str
    start: int
    stored_size: int
    size: int
    crc: int
    deflated: bool


class Directory(NamedTuple):
    members: dict[str, Member]
    comment: bytes


class _Entry(NamedTuple):
    """A member as the central directory has it; `offset` is that of its local header."""

    offset: int
    name: bytes
    flags: int
    method: int
    crc: int
    stored_size: int
    size: int


# Several formats look at the names before one reads the file.
_known: WeakKeyDictionary[File, Directory] = WeakKeyDictionary()


def read_directory(file: File) -> Directory:
    if file not in _known:
        try:
            count, size, offset, comment = _read_end(file)
            check_limit(count, _MAX_MEMBERS, "zip members", file.name)
            check_limit(size, 2 * MAX_HEADER_BYTES, "bytes of zip directory", file.name)
            entries = list(_entries(bytes(file.read(offset, size)), file))
            # Writers without zip64 let the count wrap around.
            if count not in (len(entries), len(entries) & MAX_16):
                raise _damaged(file, f"its zip directory lists {len(entries):,} members, not {count:,}")
            _known[file] = Directory(_locate(entries, offset, file), comment)
        except (struct.error, UnicodeDecodeError) as error:
            raise _damaged(file, "its zip directory is malformed") from error
    return _known[file]


def _read_end(file: File) -> tuple[int, int, int, bytes]:
    """The directory's count, size and offset, and the archive's comment."""
    length = min(file.size, LOCATOR.size + END.size + MAX_16)
    tail = bytes(file.read(file.size - length, length))
    at = tail.rfind(records.END_SIGNATURE, 0, max(0, length - END.size + len(records.END_SIGNATURE)))
    if at < 0 or at + END.size + END.unpack_from(tail, at)[-1] > length:
        raise FormatError(
            f"{file.name} is truncated: it starts as a zip file, but its {file.size:,} bytes stop short of the "
            "directory that ends one. Download or copy it again."
        )
    _, _, count, size, offset, comment_length = END.unpack_from(tail, at)
    position = file.size - length + at
    if at >= LOCATOR.size and tail.startswith(records.LOCATOR_SIGNATURE, at - LOCATOR.size):
        position -= LOCATOR.size + END64.size
        signature, *_, count, size, offset = END64.unpack(file.read(position, END64.size))
        if signature != records.END64_SIGNATURE:
            raise _damaged(file, "its zip64 end record is not where it should be")
    # Of several archives in a row, the last one's offsets would lead into the first.
    if offset + size != position:
        raise _damaged(file, "its zip directory is not where its end says, as when several files are joined")
    return count, size, offset, tail[at + END.size :][:comment_length]


def _entries(data: bytes, file: File) -> Iterator[_Entry]:
    at = 0
    while at < len(data):
        signature, _, _, flags, method, _, crc, stored_size, size, name_length, extra_length, skip, _, offset = (
            CENTRAL.unpack_from(data, at)
        )
        if signature != records.CENTRAL_SIGNATURE:
            raise _damaged(file, "its zip directory is malformed")
        name_at = at + CENTRAL.size
        extra_at = name_at + name_length
        if MAX_32 in (size, stored_size, offset):
            size, stored_size, offset = _widen([size, stored_size, offset], data[extra_at : extra_at + extra_length])
        yield _Entry(offset, data[name_at:extra_at], flags, method, crc, stored_size, size)
        at = extra_at + extra_length + skip


def _widen(values: list[int], extra: bytes) -> list[int]:
    """`values`, with those that overflowed taken from the zip64 field."""
    at = 0
    while (field := EXTRA.unpack_from(extra, at))[0] != records.ZIP64_FIELD:
        at += EXTRA.size + field[1]
    wide = iter(struct.unpack_from(f"<{values.count(MAX_32)}Q", extra, at + EXTRA.size))
    return [next(wide) if value == MAX_32 else value for value in values]


def _locate(entries: list[_Entry], limit: int, file: File) -> dict[str, Member]:
    """Follow each entry to its data, which only the local header's own lengths reveal."""
    members: dict[str, Member] = {}
    stream, end = file.stream(), 0
    for offset, raw_name, flags, method, crc, stored_size, size in sorted(entries):
        name = raw_name.decode("utf-8" if flags & records.UTF8_FLAG or raw_name.isascii() else "cp437")
        # Members that share their bytes are how a small zip file unpacks to petabytes.
        if not end <= offset < limit:
            raise _damaged(file, f"its member {name!r} overlaps another part of the file")
        stream.seek(offset)
        header = stream.read(LOCAL.size + len(raw_name))
        if not header.startswith(records.LOCAL_SIGNATURE) or header[LOCAL.size :] != raw_name:
            raise _damaged(file, f"its member {name!r} is not where the zip directory says")
        if flags & records.ENCRYPTED_FLAG or method not in (records.STORED, records.DEFLATED):
            how = "encrypted" if flags & records.ENCRYPTED_FLAG else f"compressed with zip method {method}"
            raise FormatError(f"{file.name}: its member {name!r} is {how}. Unpack it and zip it again plainly.")
        start = offset + len(header) + LOCAL.unpack_from(header)[-1]
        end = start + stored_size
        if end > limit or (size > stored_size * _MAX_DEFLATE_RATIO if method else size != stored_size):
            raise _damaged(file, f"its member {name!r} claims {size:,} bytes that it cannot have")
        if name in members:
            raise _damaged(file, f"it has two members named {name!r}")
        members[name] = Member(name, start, stored_size, size, crc, method == records.DEFLATED)
    return members


def _damaged(file: File, cause: str) -> FormatError:
    return FormatError(f"{file.name} is damaged: {cause}. Get a fresh copy.")
