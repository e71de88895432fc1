import pytest

import weightport as wp
from weightport.core.threads import run_tasks
from weightport.storage.checksums import CHUNK_BYTES, Crc32Checksum, crc32
from weightport.storage.files import MemoryFile


def test_a_mismatch_that_one_reader_finds_stops_the_other_too():
    data = memoryview(bytes(2 * CHUNK_BYTES))
    checksum = Crc32Checksum(MemoryFile(data, "file"), 0, len(data), "w", crc32(data) ^ 1)
    checksum.observe(0, data[:CHUNK_BYTES])
    with pytest.raises(wp.ChecksumError):
        checksum.observe(CHUNK_BYTES, data[CHUNK_BYTES:])
    with pytest.raises(wp.ChecksumError):
        run_tasks(checksum.remaining())
