"""One chunk of a zarr array as a tensor. Orbax often makes a whole array one chunk, so it is decompressed as read."""

import gzip
import zlib
from collections.abc import Callable
from functools import lru_cache, partial

from weightport.core.errors import FormatError
from weightport.formats.orbax.ocdbt import zstandard
from weightport.formats.orbax.streams import Fill, Rewindable
from weightport.storage.files import File
from weightport.tensors.regions import Shape
from weightport.tensors.strided import Stored

_STREAMS_AT_ONCE = 64


class Chunk(Stored):
    """Its blocks are as large as may be, so that threads take different chunks rather than wait for one stream."""

    __slots__ = ()

    @property
    def grain(self) -> Shape:
        return self.shape

    @property
    def fallible(self) -> bool:
        return True


class ChunkFile(File):
    """The `size` plain bytes of the chunk whose stored bytes `open_stored()` gives."""

    def __init__(self, open_stored: Callable[[], File], size: int, name: str, compression: str | None) -> None:
        self.open_stored, self.compression = open_stored, compression
        self.size, self.name = size, name

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self.compression:
            _stream(self).read_into(offset, buffer)
        elif (stored := self.open_stored()).size == self.size:
            stored.read_into(offset, buffer)
        else:
            raise self.damaged(f"it has {stored.size:,} bytes, not {self.size:,}")

    def damaged(self, cause: object) -> FormatError:
        return FormatError(f"{self.name} is truncated or damaged: {cause}. Copy the whole folder again.")


@lru_cache(_STREAMS_AT_ONCE)
def _stream(chunk: ChunkFile) -> Rewindable:
    return Rewindable(partial(_decompressing, chunk), chunk.size, chunk.name)


def release_streams() -> None:
    """Free the temporary files of chunks that were read in part. Any that is still wanted starts again."""
    _stream.cache_clear()


def _decompressing(chunk: ChunkFile) -> Fill:
    zstd, stored = zstandard(), chunk.open_stored().stream()
    if chunk.compression == "gzip":
        stream = gzip.GzipFile(fileobj=stored)
    else:
        stream = zstd.ZstdDecompressor().stream_reader(stored, 1 << 20, read_across_frames=True)

    def fill(buffer: memoryview) -> None:
        try:
            while buffer and (count := stream.readinto(buffer)):
                buffer = buffer[count:]
            if buffer or (stream.tell() == chunk.size and stream.read(1)):
                raise chunk.damaged(f"it does not decompress to {chunk.size:,} bytes")
        except (zstd.ZstdError, zlib.error, gzip.BadGzipFile, EOFError) as error:
            raise chunk.damaged(error) from error

    return fill
