"""Our metadata in a zip file, where no other reader mistakes it for a tensor. See docs/stored-formats.md.

It is the archive's comment. What is too long for a comment lies between the last member and the directory, and the
comment points at it.
"""

from collections.abc import Mapping

import msgspec

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, check_limit
from weightport.formats.zip.archive import Archive
from weightport.storage.checksums import Crc32Checksum, crc32

_VERSION = 1
_MARK = b'{"weightport":'
_INLINE_BYTES = 60_000


class _Comment(msgspec.Struct, omit_defaults=True):
    weightport: int
    crc32: int = 0
    metadata: msgspec.Raw = msgspec.Raw()
    span: tuple[int, int] | None = None


def encode_metadata(metadata: Mapping[str, str], offset: int) -> tuple[bytes, bytes]:
    """The bytes to put at `offset`, and the comment."""
    if not metadata:
        return b"", b""
    record = msgspec.json.encode(dict(metadata))
    if len(record) > MAX_HEADER_BYTES:
        raise FormatError(
            f"Metadata and extras may take {MAX_HEADER_BYTES:,} bytes, not {len(record):,}. Store large values as arrays."
        )
    crc = crc32(memoryview(record))
    if len(record) <= _INLINE_BYTES:
        return b"", msgspec.json.encode(_Comment(_VERSION, crc, msgspec.Raw(record)))
    return record, msgspec.json.encode(_Comment(_VERSION, crc, span=(offset, len(record))))


def read_metadata(archive: Archive) -> dict[str, str]:
    if not archive.comment.startswith(_MARK):
        return {}
    file = archive.file
    try:
        comment = msgspec.json.decode(archive.comment, type=_Comment)
        if comment.weightport != _VERSION:
            raise FormatError(f"{file.name} was written by a newer weightport. Upgrade to read it.")
        record = memoryview(comment.metadata)
        if comment.span:
            check_limit(comment.span[1], MAX_HEADER_BYTES, "bytes of metadata", file.name)
            record = memoryview(file.read(*comment.span))
        if archive.verify:
            Crc32Checksum(file, 0, len(record), "metadata", comment.crc32).observe(0, record)
        return msgspec.json.decode(record, type=dict[str, str])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(
            f"{file.name} is damaged: the metadata in its zip comment is malformed. Get a fresh copy."
        ) from error
