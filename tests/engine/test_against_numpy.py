"""Random chains of views, joins and casts, cut into random blocks, must give what NumPy gives."""

import tempfile
from math import prod
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import weightport as wp
from weightport.core.dtypes import dtype_of
from weightport.storage import checksums
from weightport.storage.files import LocalFile, MemoryFile
from weightport.tensors import blocks, kernels, reading, strided, tensor, views
from weightport.tensors.casts import cast
from weightport.tensors.derived import Computed, Elementwise, External, concat, stack
from weightport.tensors.strided import InMemory, stored

DTYPES = [np.uint8, np.int16, np.float32, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@st.composite
def sources(draw):
    shape = draw(hnp.array_shapes(min_dims=0, max_dims=4, min_side=1, max_side=12))
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(0, 120, shape).astype(dtype)
    kind, type = (
        draw(st.sampled_from(["file", "file", "big-endian", "memory", "external", "computed"])),
        dtype_of(dtype),
    )
    if kind == "memory":
        return InMemory(values), values
    if kind == "external":
        return External(values.__getitem__, shape, type, chunk=tuple(min(n, 3) for n in shape)), values
    if kind == "computed":
        return Computed(lambda array: array, [InMemory(values)], shape, type), values
    order = draw(st.permutations(range(len(shape))))
    laid_out = values.transpose(order).copy()
    data = (laid_out.view(type.carrier).byteswap() if kind == "big-endian" else laid_out).tobytes()
    file = MemoryFile(b"..." + data, "file")
    strides = laid_out.transpose(np.argsort(order)).strides if shape else ()
    crc = checksums.Crc32Checksum(file, 3, len(data), "t", checksums.crc32(data))
    return stored(file, "t", 3, shape, type, strides=strides, checksum=crc, big_endian=kind == "big-endian"), values


@st.composite
def factorings(draw, size):
    shape = []
    while size > 1 and len(shape) < 4:
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    return (*shape, size)


def step(draw, lazy, values):
    op = draw(
        st.sampled_from(
            [
                "transpose",
                "transpose",
                "reshape",
                "reshape",
                "index",
                "flip",
                "concat",
                "stack",
                "broadcast",
                "cast",
                "add",
            ]
        )
    )
    axis = draw(st.integers(0, max(0, values.ndim - 1)))
    grows = values.size < 4000 and values.ndim < 6
    if op == "transpose":
        order = draw(st.permutations(range(values.ndim)))
        return lazy.transpose(order), values.transpose(order)
    if op == "reshape" and values.size:
        shape = draw(factorings(values.size))
        return lazy.reshape(shape), values.reshape(shape)
    if op == "index":
        index = draw(hnp.basic_indices(values.shape, allow_newaxis=True))
        return lazy[index], np.asarray(values[index])
    if op == "flip" and values.ndim:
        return lazy.flip(axis), np.flip(values, axis)
    if op == "concat" and values.ndim and grows:
        index = (slice(None),) * axis + (draw(st.slices(values.shape[axis])),)
        return concat([lazy[index], lazy], axis), np.concatenate([values[index], values], axis)
    if op == "stack" and grows:
        return stack([lazy, lazy], axis), np.stack([values, values], axis)
    if op == "broadcast" and grows:
        return lazy.broadcast_to((3, *values.shape)), np.broadcast_to(values, (3, *values.shape))
    if op == "cast" and lazy.type.kind != "complex":
        dtype = draw(st.sampled_from([np.float16, np.float32, ml_dtypes.bfloat16]))
        return cast(lazy, dtype, "t"), values.astype(np.float32).astype(dtype)
    if op == "add" and values.dtype == np.float32:
        return Elementwise(np.add, [lazy, lazy], lazy.type), np.asarray(values + values)
    return lazy, values


@st.composite
def chains(draw):
    lazy, values = draw(sources())
    for _ in range(draw(st.integers(0, 6))):
        lazy, values = step(draw, lazy, values)
    return lazy, values


def assert_same(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert found.tobytes() == wanted.tobytes()


@settings(max_examples=400)
@given(
    chain=chains(),
    block=st.sampled_from([64, 200, 1024, 1 << 22]),
    run=st.sampled_from([8, 32, 8192]),
    local=st.booleans(),
)
def test_any_chain_reads_and_writes_as_numpy_does(chain, block, run, local):
    lazy, values = chain
    with (
        mock.patch.multiple(blocks, BLOCK_BYTES=block, TILE_BYTES=4 * block, _MEMORY_RUN=4),
        mock.patch.multiple(strided, _SLAB_BYTES=block, _GAP_BYTES=run, _STAGED_BYTES=run, _FEW_ELEMENTS=4),
        mock.patch.multiple(kernels, SMALL_BYTES=32, _SHORT_AXIS=2, _CACHE_LINE=8, BAND_ROWS=4),
        mock.patch.object(tensor, "RUN_BYTES", run),
        mock.patch.object(strided.Stored, "rereads_cheaply", local),
        mock.patch.object(views, "_SPARE_BYTES", block),
        mock.patch.object(reading, "TINY_BYTES", 16),
        tempfile.TemporaryDirectory() as folder,
    ):
        assert_same(lazy.numpy(), values)
        wp.save(wp.Checkpoint({"before": InMemory(np.arange(3)), "t": lazy}), Path(folder, "t.safetensors"))
        with wp.open(Path(folder, "t.safetensors")) as written:
            assert_same(written["t"].numpy(), values)
            assert wp.diff(written, wp.Checkpoint({"before": InMemory(np.arange(3)), "t": lazy})).ok


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4099, 5003), (1, 0)),
        ((2048, 4096), (1, 0)),
        ((9001, 1201), (1, 0)),
        ((3, 1_000_003), (1, 0)),
        ((1_000_003, 3), (1, 0)),
        ((700, 513, 3, 3), (0, 2, 3, 1)),
        ((700, 513, 3, 3), (2, 3, 1, 0)),
        ((130, 170, 190), (2, 0, 1)),
    ],
)
def test_large_transposes_at_the_real_block_sizes(tmp_path, shape, axes):
    from safetensors.numpy import load_file

    values = np.arange(prod(shape), dtype=np.int32).reshape(shape)
    wp.save({"t": values}, tmp_path / "a.safetensors")
    with wp.open(tmp_path / "a.safetensors") as source:
        wp.save({"t": source["t"].transpose(axes)}, tmp_path / "b.safetensors")
    assert np.array_equal(load_file(tmp_path / "b.safetensors")["t"], values.transpose(axes))
    assert wp.verify(tmp_path / "b.safetensors").checksummed == 1


class CountingFile(MemoryFile):
    count = 0

    def read_into(self, offset, buffer):
        self.count += len(buffer)
        super().read_into(offset, buffer)


def test_a_slice_reads_only_its_own_bytes():
    values = np.arange(1000 * 8192, dtype=np.int32).reshape(1000, 8192)
    file = CountingFile(values.tobytes(), "file")
    piece = stored(file, "t", 0, values.shape, dtype_of(values.dtype)).T[100:300, 10:20]
    assert file.count == 0
    assert np.array_equal(piece, values.T[100:300, 10:20])
    assert file.count == piece.nbytes


def test_memory_is_bounded_by_blocks_not_by_the_tensor(tmp_path):
    import tracemalloc

    row = InMemory(np.arange(20_000, dtype=np.float32))
    huge = concat([row.broadcast_to((3000, 20_000))] * 2).T
    tracemalloc.start()
    try:
        wp.save({"t": huge}, tmp_path / "t.safetensors", dtype="float16")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < huge.nbytes / 3
    assert wp.open(tmp_path / "t.safetensors")["t"][2000, -1].numpy() == 2000


@pytest.mark.parametrize("shape", [(11008, 4096), (14336, 4096), (4096, 14336), (32000, 2048), (32768, 65536)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_usual_matrices_are_written_in_unbroken_rows_from_a_local_file(tmp_path, shape, dtype):
    (tmp_path / "file").touch()
    transposed = strided.Stored(LocalFile(tmp_path / "file"), 0, shape, dtype_of(dtype)).T
    box = blocks.file_block_shape(transposed)
    assert prod(box) * transposed.type.itemsize <= 2 * blocks.TILE_BYTES
    assert box[1] == shape[0]


def test_a_source_that_is_costly_to_reread_is_read_once(tmp_path):
    values = np.arange(9000 * 1200, dtype=np.int32).reshape(9000, 1200)
    file = CountingFile(values.tobytes(), "file")
    wp.save({"t": stored(file, "t", 0, values.shape, dtype_of(values.dtype)).T}, tmp_path / "t.safetensors")
    assert file.count == values.nbytes
    assert np.array_equal(wp.open(tmp_path / "t.safetensors")["t"], values.T)
