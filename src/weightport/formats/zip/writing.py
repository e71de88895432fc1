"""Laying out a zip file: always zip64, never compressed, with every tensor on a multiple of 64 bytes."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

from weightport.core.errors import FormatError
from weightport.engine.layout import Layout
from weightport.formats.zip import records
from weightport.formats.zip.metadata import encode_metadata
from weightport.formats.zip.records import CENTRAL, END, END64, EXTRA, LOCAL, LOCATOR, MAX_16, MAX_32
from weightport.storage.checksums import crc32, join_crc32
from weightport.tensors.tensor import Tensor

ALIGNMENT = 64

_VERSION = 45  # The first with zip64.
_MADE_BY = 3 << 8 | _VERSION  # Unix, so that the file mode counts.
_MODE = 0o100644
_DATE = 1 << 5 | 1  # 1 January 1980: the same weights always make the same bytes.
_PADDING_FIELD = 0x4246  # torch's "FB".
_LOCAL_EXTRA = struct.Struct("<HHQQHH")  # The zip64 field, and the start of the padding.
_CENTRAL_EXTRA = struct.Struct("<HHQQQ")


class NewMember(NamedTuple):
    """A member to write: `header`, then the bytes of `tensor` if it has one."""

    name: str
    header: bytes = b""
    tensor: Tensor | None = None


class _Placed(NamedTuple):
    member: NewMember
    name: bytes
    offset: int
    padding: int
    size: int


def zip_layout(members: Sequence[NewMember], metadata: Mapping[str, str]) -> Layout:
    placed, tensors, offsets = [], [], []
    end = 0
    for member in members:
        name = _encode_name(member.name)
        unpadded = end + LOCAL.size + len(name) + _LOCAL_EXTRA.size
        padding = -unpadded % ALIGNMENT
        size = len(member.header)
        if member.tensor is not None:
            tensors.append(member.tensor)
            offsets.append(unpadded + padding + size)
            size += member.tensor.nbytes
        placed.append(_Placed(member, name, end, padding, size))
        end = unpadded + padding + size
    spilled, comment = encode_metadata(metadata, end)
    directory_size = sum(CENTRAL.size + len(place.name) + _CENTRAL_EXTRA.size for place in placed)
    ending = _ending(len(placed), directory_size, end + len(spilled), comment)

    def frame(digests: Sequence[Sequence[int]]) -> Iterator[tuple[int, bytes]]:
        directory = []
        for place, crc in zip(placed, _crcs(placed, iter(digests)), strict=True):
            local, central = _headers(place, crc)
            directory.append(central)
            yield place.offset, local
        yield end, b"".join([spilled, *directory, ending])

    return Layout(end + len(spilled) + directory_size + len(ending), tensors, offsets, frame, crc32)


def _encode_name(name: str) -> bytes:
    encoded = name.encode(errors="replace")
    # Python's zipfile would cut the name at a NUL.
    if len(encoded) > MAX_16 or "\0" in name or encoded.decode() != name:
        raise FormatError(f"A zip file cannot have a member named {name[:200]!r}. Rename that tensor.")
    return encoded


def _crcs(placed: Sequence[_Placed], digests: Iterator[Sequence[int]]) -> Iterator[int]:
    for member, _, _, _, size in placed:
        crc = zlib_ng.crc32(member.header)
        if member.tensor is not None:
            rest = size - len(member.header)
            crc = zlib_ng.crc32_combine(crc, join_crc32(next(digests), rest), rest)
        yield crc


def _headers(place: _Placed, crc: int) -> tuple[bytes, bytes]:
    """All that precedes a member's tensor, and its entry in the directory."""
    member, name, offset, padding, size = place
    shared = (_VERSION, records.UTF8_FLAG, records.STORED, _DATE, crc, MAX_32, MAX_32, len(name))
    local = (
        LOCAL.pack(records.LOCAL_SIGNATURE, *shared, _LOCAL_EXTRA.size + padding),
        name,
        _LOCAL_EXTRA.pack(records.ZIP64_FIELD, 16, size, size, _PADDING_FIELD, padding),
        bytes(padding),
        member.header,
    )
    central = (
        CENTRAL.pack(records.CENTRAL_SIGNATURE, _MADE_BY, *shared, _CENTRAL_EXTRA.size, 0, _MODE, MAX_32),
        name,
        _CENTRAL_EXTRA.pack(records.ZIP64_FIELD, _CENTRAL_EXTRA.size - EXTRA.size, size, size, offset),
    )
    return b"".join(local), b"".join(central)


def _ending(count: int, size: int, offset: int, comment: bytes) -> bytes:
    """What follows a directory of `count` members and `size` bytes at `offset`."""
    short_count = min(count, MAX_16)
    end = END.pack(
        records.END_SIGNATURE, short_count, short_count, min(size, MAX_32), min(offset, MAX_32), len(comment)
    )
    if not count:  # NumPy knows an empty archive only by this record's signature at the start of the file.
        return end + comment
    end64 = END64.pack(records.END64_SIGNATURE, END64.size - 12, _MADE_BY, _VERSION, count, count, size, offset)
    return end64 + LOCATOR.pack(records.LOCATOR_SIGNATURE, offset + size, 1) + end + comment
