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
_INLINE_BYTES = 3900  # torch's zip reader can fail on a file whose end record is not in its last 4096 bytes.


class _Comment(msgspec.Struct, omit_defaults=True):
    weightport: int
    crc32: int = 0
    metadata: msgspec.Raw = msgspec.Raw()
    span: tuple[int, int] = (0, 0)


def encode_metadata(metadata: Mapping[str, str], offset: int) -> tuple[bytes, bytes]:
    """The bytes to put at `offset`, and the comment."""
    record = msgspec.json.encode(dict(metadata))
    if len(record) > MAX_HEADER_BYTES:
        raise FormatError(
            f"Metadata may take {MAX_HEADER_BYTES:,} bytes, not {len(record):,}. Store large values as arrays."
        )
    crc = crc32(memoryview(record))
    if len(record) <= _INLINE_BYTES:
        return b"", msgspec.json.encode(_Comment(_VERSION, crc, msgspec.Raw(record)))
    return record, msgspec.json.encode(_Comment(_VERSION, crc, span=(offset, len(record))))


def read_metadata(archive: Archive, foreign: Mapping[str, str] = {}) -> Mapping[str, str]:
    """What we stored, or `foreign` for an archive that we did not write."""
    if not archive.comment.startswith(_MARK):
        return foreign
    file = archive.file
    try:
        comment = msgspec.json.decode(archive.comment, type=_Comment)
        if comment.weightport != _VERSION:
            raise FormatError(f"{file.name} was written by a newer weightport. Upgrade to read it.")
        offset, size = comment.span
        check_limit(size, MAX_HEADER_BYTES, "bytes of metadata", file.name)
        # A tool that rewrites the archive may keep the comment and drop what it points at.
        record = memoryview(file.read(offset, size) if 0 < size <= file.size - offset else comment.metadata)
        if archive.verify:
            Crc32Checksum(file, 0, len(record), "metadata", comment.crc32).observe(0, record)
        return msgspec.json.decode(record, type=dict[str, str])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if not archive.verify:
            return {}
        raise FormatError(
            f"{file.name} is damaged: the metadata in its zip comment is malformed. "
            "Get a fresh copy, or read it without the metadata with verify=False (--no-verify)."
        ) from error
