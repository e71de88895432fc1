"""The contents of a zip file's members, guarded by their CRCs."""

from functools import lru_cache, partial

from zlib_ng import zlib_ng

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, check_limit
from weightport.formats.zip.directory import Member, read_directory
from weightport.formats.zip.inflating import Inflated, Inflater, Pieces
from weightport.storage.checksums import Checksum, Crc32Checksum
from weightport.storage.files import File

_INFLATING_AT_ONCE = 8


class Archive:
    """A zip file. Without `verify`, no CRC is checked."""

    def __init__(self, file: File, verify: bool = True) -> None:
        self.file = file
        self.members, self.comment = read_directory(file)
        # torch can be told to skip the CRCs, and then writes zeros.
        self.verify = verify and any(member.crc for member in self.members.values())
        self._pieces = lru_cache(_INFLATING_AT_ONCE)(partial(Pieces, file))
        self._stream = file.stream()

    def member(self, name: str) -> Member:
        if name not in self.members:
            raise FormatError(f"{self.file.name} is damaged: its member {name!r} is missing. Get a fresh copy.")
        return self.members[name]

    def locate(self, member: Member) -> tuple[File, int]:
        """A file that has the member's plain bytes, and where in it they start."""
        return (Inflated(self.file, member, self._pieces), 0) if member.deflated else (self.file, member.start)

    def checksum(self, member: Member, label: str, header: bytes = b"") -> Checksum | None:
        """The guard of what follows `header` in a member. It fails if the header is damaged, too."""
        if not self.verify:
            return None
        file, start = self.locate(member)
        size, expected = member.size - len(header), member.crc
        if header:
            # A CRC is linear, so the header's share can be taken out; chunks then begin where the tensor's blocks do.
            expected ^= zlib_ng.crc32_combine(zlib_ng.crc32(header), 0, size)
        return Crc32Checksum(file, start + len(header), size, label, expected)

    def peek(self, member: Member, count: int) -> bytes:
        """A member's first bytes, unchecked."""
        count = min(count, member.size)
        if member.deflated:
            return Inflater(self.file, member).take(count)
        self._stream.seek(member.start)
        return self._stream.read(count)

    def read(self, member: Member) -> bytes:
        """A whole member, checked."""
        if member.deflated:
            check_limit(member.size, MAX_HEADER_BYTES, f"bytes in the member {member.name!r}", self.file.name)
        data = self.peek(member, member.size)
        if self.verify:
            Crc32Checksum(self.file, 0, len(data), member.name, member.crc).observe(0, memoryview(data))
        return data
