"""TensorFlow is too large to install for tests. `data/sliced` was written by its 2.22, with:

tf.raw_ops.SaveV2(
    prefix="sliced/model",
    tensor_names=["w", "w", "w", "flag", "half", "note"],
    shape_and_slices=["200 3 0,70:-", "200 3 70,130:0,1", "200 3 70,130:1,2", "", "", ""],
    tensors=[W[:70], W[70:, :1], W[70:, 1:], True, tf.constant([1.5, -2], tf.bfloat16), "text"],
)

`data/narrow` has [0, 1, 1] in each of the types that name its tensors.
"""

import shutil
from pathlib import Path

import google_crc32c
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightport as wp
from tests.formats.arrays import assert_same
from weightport.core.errors import ChecksumError
from weightport.formats.binary.crc32c import join_crc32c
from weightport.formats.mosaic import mosaic
from weightport.storage.checksums import CHUNK_BYTES
from weightport.tensors.strided import InMemory

SLICED = Path(__file__).parent / "data" / "sliced"
DATA = "model.data-00000-of-00001"
W = np.arange(600, dtype=np.int16).reshape(200, 3)
EXPECTED = {"w": W, "flag": np.array(True), "half": np.array([1.5, -2], ml_dtypes.bfloat16)}


def copy_as(folder, prefix):
    folder.mkdir(exist_ok=True)
    for file in SLICED.iterdir():
        shutil.copyfile(file, folder / file.name.replace("model", prefix))


@pytest.mark.parametrize("name", ["model.index", "model", ""])
def test_opens_by_index_prefix_or_folder(name):
    with wp.open(SLICED / name) as checkpoint:
        assert_same(checkpoint.arrays(), EXPECTED)
        assert (checkpoint.format, list(checkpoint.extras)) == ("tf-bundle", ["note"])


def test_types_narrower_than_a_byte_take_one_each():
    expected = {name: np.array([0, 1, 1], getattr(ml_dtypes, name)) for name in ("int2", "uint2", "float4_e2m1fn")}
    assert_same(wp.open(SLICED.with_name("narrow")).arrays(), expected)


def test_a_saved_model_gives_its_variables(tmp_path):
    copy_as(tmp_path / "variables", "variables")
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    assert_same(wp.open(tmp_path).arrays(), EXPECTED)


def test_the_state_file_chooses_among_several(tmp_path):
    for prefix in ("ckpt-1", "ckpt-2", "ckpt-3"):
        copy_as(tmp_path, prefix)
    with pytest.raises(wp.WeightportError, match="several TensorFlow checkpoints: ckpt-1, ckpt-2, ckpt-3"):
        wp.open(tmp_path)
    for other in ("ckpt-1", "ckpt-3"):
        (tmp_path / f"{other}.index").write_bytes(b"spoilt")
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/ckpt-2"\r\n')
    assert_same(wp.open(tmp_path).arrays(), EXPECTED)


@pytest.mark.parametrize(("name", "message"), [(DATA, "in 'w'"), ("model.index", "in the index")])
def test_a_flipped_bit_is_caught(tmp_path, name, message):
    copy_as(tmp_path, "model")
    data = bytearray((tmp_path / name).read_bytes())
    data[100] ^= 1
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ChecksumError, match=message):
        wp.open(tmp_path).arrays()
    if name == DATA:
        assert (wp.open(tmp_path, verify=False)["w"].numpy() != W).sum() == 1


@given(st.integers(0, 3 * CHUNK_BYTES))
def test_chunk_crcs_join_to_the_whole(size):
    data = np.random.default_rng(size).bytes(size)
    chunks = [google_crc32c.value(data[start : start + CHUNK_BYTES]) for start in range(0, size, CHUNK_BYTES)]
    assert join_crc32c(chunks, size) == google_crc32c.value(data)


@pytest.mark.parametrize("rows", [[(0, 70), (71, 200)], [(0, 70), (69, 199)], [(0, 70)], [(1, 200)], []])
def test_slices_with_a_gap_or_an_overlap_are_refused(rows):
    with pytest.raises(wp.WeightportError, match="pieces of tensor 'w' do not make up"):
        mosaic([((start, 0), InMemory(W[start:stop])) for start, stop in rows], W.shape, "a file", "w")
