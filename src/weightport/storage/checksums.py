"""Checksums over fixed chunks, so that they can be made and checked in parallel and in part."""

from collections.abc import Callable, Sequence
from functools import partial

from xxhash import xxh3_64_intdigest
from zlib_ng import zlib_ng

from weightport.core.errors import ChecksumError
from weightport.core.scratch import scratch
from weightport.core.threads import Task
from weightport.storage.files import File

CHUNK_BYTES = 1 << 20  # Part of our stored formats.

Digest = Callable[[memoryview], int]
xxh3: Digest = xxh3_64_intdigest
crc32: Digest = zlib_ng.crc32  # Four times as fast as zlib's.


def chunk_count(size: int) -> int:
    return -(-size // CHUNK_BYTES)


def chunks_within(start: int, length: int, size: int) -> range:
    """The chunks of `size` bytes that lie wholly inside `length` bytes from `start`."""
    stop = start + length
    return range(max(0, chunk_count(start)), chunk_count(size) if stop >= size else stop // CHUNK_BYTES)


def join_crc32(chunk_crcs: Sequence[int], size: int) -> int:
    """The CRC-32 of `size` bytes, from those of their chunks."""
    crc = chunk_crcs[0] if chunk_crcs else 0
    for index in range(1, len(chunk_crcs)):
        crc = zlib_ng.crc32_combine(crc, chunk_crcs[index], min(CHUNK_BYTES, size - index * CHUNK_BYTES))
    return crc


def digest_chunk(digest: Digest, file: File, start: int, size: int, index: int) -> int:
    """Read and digest one chunk of the `size` bytes at `start`."""
    with scratch((min(CHUNK_BYTES, size - index * CHUNK_BYTES),)) as chunk:
        file.read_into(start + index * CHUNK_BYTES, chunk.data)
        return digest(chunk.data)


class Checksum:
    """Guards the `size` bytes at `start`, which hold the tensor `label`. Each chunk is checked once."""

    __slots__ = ("_found", "file", "label", "size", "start")

    @staticmethod
    def digest(data: memoryview, /) -> int:
        raise NotImplementedError

    def __init__(self, file: File, start: int, size: int, label: str) -> None:
        self.file, self.start, self.size, self.label = file, start, size, label
        self._found: dict[int, int] = {}

    def observe(self, offset: int, data: memoryview) -> None:
        """Check the chunks that `data`, just read from `offset`, belongs to."""
        first = offset - self.start
        if first == 0 and len(data) == self.size <= CHUNK_BYTES:
            self._record(0, self.digest(data))
            return
        whole = chunks_within(first, len(data), self.size)
        for index in range(max(0, first) // CHUNK_BYTES, chunk_count(min(first + len(data), self.size))):
            if index in self._found:
                continue
            if index in whole:
                begin = index * CHUNK_BYTES
                chunk = data[begin - first : min(begin + CHUNK_BYTES, self.size) - first]
                self._record(index, self.digest(chunk))
            else:
                self._read_chunk(index)

    def remaining(self) -> list[Task]:
        """What must still run before the bytes observed so far can be trusted."""
        return []

    def _read_chunk(self, index: int) -> None:
        self._record(index, digest_chunk(self.digest, self.file, self.start, self.size, index))

    def _record(self, index: int, digest: int) -> None:
        raise NotImplementedError

    def _mismatch(self) -> ChecksumError:
        return ChecksumError(
            f"{self.file.name}: checksum mismatch in {self.label!r}: the file was damaged after it was written. "
            "Get a fresh copy, or read it as it is with verify=False (--no-verify)."
        )


class ChunkChecksum(Checksum):
    """One XXH3 digest a chunk: our own files' kind."""

    __slots__ = ("_expected",)
    digest = staticmethod(xxh3)

    def __init__(self, file: File, start: int, size: int, label: str, expected: Sequence[int]) -> None:
        super().__init__(file, start, size, label)
        self._expected = expected

    def _record(self, index: int, digest: int) -> None:
        if digest != self._expected[index]:
            raise self._mismatch()
        self._found[index] = digest


class Crc32Checksum(Checksum):
    """One CRC-32 for the whole range, as in a zip file. Trusting any part of it takes reading it all."""

    __slots__ = ("_expected", "_is_sound")
    digest = staticmethod(crc32)
    join = staticmethod(join_crc32)

    def __init__(self, file: File, start: int, size: int, label: str, expected: int) -> None:
        super().__init__(file, start, size, label)
        self._expected, self._is_sound = expected, False

    def remaining(self) -> list[Task]:
        if self._is_sound or not self._found:
            return []
        unread = [index for index in range(chunk_count(self.size)) if index not in self._found]
        # With every chunk read, another thread is about to compare, or an earlier read has found a mismatch.
        return [partial(self._read_chunk, index) for index in unread] if unread else [self._compare]

    def _record(self, index: int, digest: int) -> None:
        self._found[index] = digest
        if len(self._found) == chunk_count(self.size):
            self._compare()

    def _compare(self) -> None:
        found = self._found
        if self.join([found[index] for index in range(len(found))], self.size) != self._expected:
            raise self._mismatch()
        self._is_sound = True
