import io
import zipfile

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weightport as wp
from weightport.core.errors import ChecksumError
from weightport.tensors.extras import Opaque

A = np.arange(24).reshape(2, 3, 4)
TYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128"
ARRAYS = {
    **{name: A.astype(name) for name in TYPES.split()},
    "fortran": np.asfortranarray(A),
    "transposed": A.transpose(1, 0, 2),
    "stepped": A[:, ::2, ::-1],
    "broadcast": np.broadcast_to(A[0], (3, 3, 4)),
    "big-endian": A.astype(">c8"),
    "scalar": np.array(2.5),
    "empty": np.zeros((2, 0)),
    "dir/é x.npy.w": A,
    "large": np.random.default_rng(0).random((1001, 600)).T,
}


def assert_all_equal(found, arrays):
    assert set(found) == set(arrays)
    for name, array in arrays.items():
        assert_array_equal(np.asarray(found[name]), array.astype(array.dtype.newbyteorder("=")), name, strict=True)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_reads_what_numpy_writes(tmp_path, save):
    save(tmp_path / "a.npz", **ARRAYS)
    with wp.open(tmp_path / "a.npz") as checkpoint:
        assert checkpoint.format == "npz"
        assert_all_equal(checkpoint, ARRAYS)
        assert_all_equal(checkpoint.arrays(), ARRAYS)


@pytest.mark.parametrize("arrays", [ARRAYS, {}])
def test_numpy_reads_what_we_write(tmp_path, arrays):
    wp.save(arrays, tmp_path / "a.npz")
    assert_all_equal(np.load(tmp_path / "a.npz"), arrays)
    assert_all_equal(wp.open(tmp_path / "a.npz"), arrays)


def test_bfloat16_keeps_its_type_between_numpy_mlx_and_us(tmp_path):
    values = np.array([1, -2, 0.5], ml_dtypes.bfloat16)
    np.savez(tmp_path / "numpy.npz", w=values)
    mx.savez(str(tmp_path / "mlx.npz"), w=mx.array(values))
    wp.save({"w": values}, tmp_path / "ours.npz")
    for name in ("numpy.npz", "mlx.npz", "ours.npz"):
        assert_array_equal(wp.open(tmp_path / name)["w"].numpy(), values, strict=True)
    assert_array_equal(np.load(tmp_path / "ours.npz")["w"].view(ml_dtypes.bfloat16), values)
    loaded = mx.load(str(tmp_path / "ours.npz"))["w"]
    assert (loaded.dtype, loaded.tolist()) == (mx.bfloat16, [1, -2, 0.5])


def test_a_one_byte_type_is_never_guessed(tmp_path):
    np.savez(tmp_path / "a.npz", scales=np.ones(2, ml_dtypes.float8_e4m3fn))
    with pytest.raises(wp.WeightportError, match="tensor 'scales' has the dtype 'V1'"):
        wp.open(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "int4"])
def test_our_one_byte_types_round_trip_and_other_readers_get_the_bits(tmp_path, name):
    values = np.array([[1, 2, -3]], getattr(ml_dtypes, name))
    wp.save({"w": values}, tmp_path / "a.npz")
    assert_array_equal(wp.open(tmp_path / "a.npz")["w"].numpy(), values, strict=True)
    assert_array_equal(np.load(tmp_path / "a.npz")["w"], values.view(np.uint8), strict=True)
    assert_array_equal(mx.load(str(tmp_path / "a.npz"))["w"], values.view(np.uint8))


@pytest.mark.parametrize("size", [1, 100_000])
def test_the_tree_and_metadata_round_trip_without_becoming_arrays(tmp_path, size):
    tree = {"layers": [{"w": np.ones((2, 3), np.float32)}, (np.array(1), "relu")], 3: {"note": "x" * size}}
    wp.save(tree, tmp_path / "a.npz", metadata={"by": "é"})
    assert set(np.load(tmp_path / "a.npz")) == set(mx.load(str(tmp_path / "a.npz"))) == {"layers.0.w", "layers.1.0"}
    checkpoint = wp.open(tmp_path / "a.npz")
    assert checkpoint.metadata["by"] == "é"
    np.testing.assert_equal(checkpoint.tree(), tree)


class Payload:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_text_becomes_extras_and_objects_stay_unread(tmp_path, save):
    members = {
        "params:mlp/~/linear_0:w": A,
        "config:levels": np.array(13),
        "description": np.array("Ünï"),
        "blank": np.array(""),
        "names": np.array([["a", "bc"], ["d", ""]]).T,
        "raw": np.array(b"ab"),
        "treedef": np.array([Payload()]),
        "table": np.zeros(2, [("shape", "f4")]),
        "day": np.array("2020-01-01", "M8[D]"),
    }
    save(tmp_path / "a.npz", **members)
    checkpoint = wp.open(tmp_path / "a.npz")
    assert list(checkpoint) == ["params:mlp/~/linear_0:w", "config:levels"]
    unread = dict.fromkeys(("treedef", "table", "day"), Opaque("numpy.ndarray"))
    assert checkpoint.extras == {
        "description": "Ünï",
        "blank": "",
        "names": [["a", "d"], ["bc", ""]],
        "raw": b"ab",
        **unread,
    }


def test_damage_to_a_header_is_caught_by_the_members_crc(tmp_path):
    np.savez(tmp_path / "a.npz", w=np.ones(3, np.float32))
    (tmp_path / "a.npz").write_bytes((tmp_path / "a.npz").read_bytes().replace(b"<f4", b"<i4"))
    with pytest.raises(ChecksumError, match="'w'"):
        wp.open(tmp_path / "a.npz")["w"].numpy()


def with_header(path, **header):
    record = io.BytesIO()
    np.lib.format.write_array_header_2_0(record, {"fortran_order": False, **header})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("w.npy", record.getvalue())
    return path


@pytest.mark.parametrize(
    ("descr", "shape", "message"),
    [
        ("<f4", (10**12,), "takes 4,000,000,000,000 bytes, but has 0"),
        ("<f4", (0, 2**62, 2**62), "impossible shape"),
        ("<f4", (-1,), "malformed npy header"),
        ("<U0", (10**12,), "bytes of text"),
        ("<U1", (10**12, 0), "bytes of text"),
    ],
)
def test_a_header_that_claims_too_much(tmp_path, descr, shape, message):
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(with_header(tmp_path / "a.npz", descr=descr, shape=shape))


@pytest.mark.parametrize(("convention", "members"), [("haiku", ["w", "license"]), ("mlx", ["w"])])
def test_text_members_come_back_except_for_mlx(tmp_path, convention, members):
    np.savez(tmp_path / "a.npz", w=np.ones(2), license="é")
    wp.convert(tmp_path / "a.npz", tmp_path / "a.safetensors")
    with wp.open(tmp_path / "a.safetensors") as checkpoint:
        wp.save(checkpoint, tmp_path / "b.npz", metadata={"weightport.convention": convention})
    with np.load(tmp_path / "b.npz") as file:
        assert (list(file), file.get("license", "é")) == (members, "é")
    assert wp.open(tmp_path / "b.npz").extras == {"license": "é"}
