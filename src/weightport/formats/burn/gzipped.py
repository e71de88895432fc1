"""A record under gzip (`.mpk.gz`). Finding its tensors takes unpacking all of it, which goes to a temporary file."""

import gzip
import zlib
from dataclasses import replace
from tempfile import TemporaryFile

from weightport import formats
from weightport.core.errors import FormatError, StorageError
from weightport.formats.burn import record
from weightport.formats.request import Request
from weightport.storage import system
from weightport.storage.files import File, explained
from weightport.tensors.checkpoint import Checkpoint

# Weights barely shrink; a small model that is all zeros may.
_MAX_RATIO, _ALWAYS_ALLOWED_BYTES = 20, 256 << 20


def sniff(head: bytes, file: File) -> bool:
    try:
        return formats.starts_as("burn.record", zlib.decompressobj(31).decompress(head, 1024))
    except zlib.error:
        return False


def read(file: File, request: Request) -> Checkpoint:
    unpacked = _Unpacked(file)
    return replace(record.read(unpacked, request), closers=(unpacked.close,))


class _Unpacked(File):
    def __init__(self, file: File) -> None:
        self.name, self.size = file.name, 0
        most = max(_MAX_RATIO * file.size, _ALWAYS_ALLOWED_BYTES)
        with explained("unpack", file.name), gzip.open(file.stream()) as stream:
            self._copy = TemporaryFile()  # noqa: SIM115
            try:
                while piece := stream.read(1 << 20):
                    self.size += self._copy.write(piece)
                    if self.size > most:
                        raise FormatError(f"{file.name} unpacks to over {most:,} bytes. If that is right, gunzip it.")
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise FormatError(f"{file.name} is truncated or damaged: {error}. Get a fresh copy.") from error
            self._copy.flush()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._copy.closed:
            raise StorageError(f"Cannot read {self.name}: its checkpoint was closed.")
        self.require(offset, len(buffer), "a tensor")
        while buffer:
            count = system.read_at(self._copy.fileno(), [buffer], offset)
            offset, buffer = offset + count, buffer[count:]

    def close(self) -> None:
        if hasattr(self, "_copy"):
            self._copy.close()

    __del__ = close
