import json

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import weightport as wp

TYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 "
TYPES += "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"


def raw(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def handmade(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def test_every_dtype_both_ways_with_the_reference_library(tmp_path):
    tensors = {name: torch.arange(1, 16).reshape(3, 5).float().to(getattr(torch, name)) for name in TYPES.split()}
    tensors["packed"] = torch.arange(6, dtype=torch.uint8).reshape(2, 3).view(torch.float4_e2m1fn_x2)
    save_file(tensors, tmp_path / "theirs", {"note": "kept"})
    with wp.open(tmp_path / "theirs") as theirs:
        for name in TYPES.split():
            assert (theirs[name].dtype.name, theirs[name].numpy().tobytes()) == (name, raw(tensors[name]))
    wp.convert(tmp_path / "theirs", tmp_path / "ours.safetensors")
    for name, tensor in load_file(tmp_path / "ours.safetensors").items():
        assert (tensor.dtype, tensor.shape, raw(tensor)) == (
            tensors[name].dtype,
            tensors[name].shape,
            raw(tensors[name]),
        )
    assert wp.open(tmp_path / "ours.safetensors").metadata.items() >= {("format", "pt"), ("note", "kept")}


def test_r6_unaligned_data_and_null_metadata_from_mlx(tmp_path):
    arrays = {"a": np.uint8([1, 2, 3]), "b": np.float32([1.5, -2]), "c": np.uint8([4, 5, 6])}
    mx.save_safetensors(str(tmp_path / "m.safetensors"), {name: mx.array(a) for name, a in arrays.items()})
    assert wp.diff(tmp_path / "m.safetensors", arrays).ok


def test_r6_empty_and_0d_tensors_and_an_aligned_header(tmp_path):
    arrays = {
        "s": np.array(2.5, np.float32),
        "e": np.zeros(0, np.int8),
        "f": np.zeros((2, 0), np.float32),
        "w": np.ones(3),
    }
    wp.save(arrays, path := tmp_path / "a.safetensors")
    assert int.from_bytes(path.read_bytes()[:8], "little") % 8 == 0
    for read in (wp.open(path).arrays(), {name: t.numpy() for name, t in load_file(path).items()}):
        assert repr(sorted(read.items())) == repr(sorted(arrays.items()))


def test_w1_views_and_byte_orders_are_written_as_their_values(tmp_path):
    base = np.arange(6, dtype=np.float32).reshape(2, 3)
    views = {
        "t": base.T,
        "s": base[:, ::2],
        "r": base[::-1],
        "b": np.broadcast_to(base[0], (4, 3)),
        "e": base.astype(">f4"),
    }
    views["bf16"] = base.astype(ml_dtypes.bfloat16).T
    wp.save(views, path := tmp_path / "v.safetensors")
    for name, view in views.items():
        assert load_file(path)[name].tolist() == mx.load(str(path))[name].tolist() == view.tolist()
        assert wp.open(path)[name].numpy().tolist() == view.tolist()


def test_every_flipped_bit_is_caught(tmp_path):
    wp.save({"a": np.arange(3.0), "tree": [np.int8([1]), None]}, path := tmp_path / "a.safetensors")
    good = path.read_bytes()
    for bit in range(8 * len(good)):
        path.write_bytes((int.from_bytes(good, "little") ^ 1 << bit).to_bytes(len(good), "little"))
        with pytest.raises(wp.FormatError, match=r"a\.safetensors"), wp.open(path) as checkpoint:
            checkpoint.arrays()


def test_a_mismatch_names_the_tensor_and_spares_other_chunks(tmp_path):
    values = np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)
    wp.save({"fine": values, "hit": values}, path := tmp_path / "a.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    checkpoint = wp.open(path)
    assert np.array_equal(checkpoint["hit"][:10], values[:10])
    for piece in (checkpoint["hit"], checkpoint["hit"].T, checkpoint["hit"][-1, :2]):
        with pytest.raises(wp.ChecksumError, match=r"a\.safetensors.*'hit'"):
            piece.numpy()
    assert wp.open(path, verify=False)["hit"][-1, -1].numpy() != values[-1, -1]


def test_a_file_that_another_tool_edited_with_our_metadata_kept_still_opens(tmp_path):
    wp.save({"a": [np.ones(3, np.float32)]}, ours := tmp_path / "ours.safetensors")
    with safe_open(ours, "pt") as file:
        save_file({"a.0": torch.zeros(3), "b": torch.ones(1)}, tmp_path / "edited", file.metadata())
    assert repr(wp.open(tmp_path / "edited").tree()) == repr({"a": {"0": np.zeros(3, "f4")}, "b": np.ones(1, "f4")})


def entry(shape, begin, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": entry([4], 0, 4)}, 3, "truncated"),
        ({"a": entry([4], 0, 4)}, 5, "1 bytes follow"),
        ({"a": entry([4], 0, 4), "b": entry([4], 2, 6)}, 6, "'b' starts at byte 2"),
        ({"a": entry([5], 0, 4)}, 4, "'a' is uint8"),
        ({"a": entry([-4], 0, 4)}, 4, "'a' is malformed"),
        ({"a": entry([0, 2**62], 0, 0)}, 0, "impossible shape"),
        ({"a": entry([1] * 100, 0, 1)}, 1, "'a' is malformed"),
        ({"a": entry([4], 0, 4, "X9")}, 4, "unknown dtype 'X9'"),
        ({"__metadata__": {"n": 1}}, 0, "__metadata__"),
        ({"__metadata__": {"weightport.tree": "[]"}}, 0, "malformed"),
        ({"__metadata__": {"weightport.tree": '{"version": 2}'}}, 0, "newer weightport"),
        pytest.param(b'{"a":' + b"[" * 100_000, 0, "malformed", id="deep"),
    ],
)
def test_a_header_that_lies_is_refused(tmp_path, header, size, cause):
    with pytest.raises(wp.FormatError, match=f"bad.*{cause}"):
        wp.open(handmade(tmp_path / "bad", header, bytes(size)))


def test_a_header_past_the_limit_is_not_read(tmp_path):
    (tmp_path / "big").write_bytes((2**31).to_bytes(8, "little") + b"{}")
    with pytest.raises(wp.FormatError, match="past the limit"):
        wp.open(tmp_path / "big")


def test_what_the_format_cannot_hold_is_refused(tmp_path):
    with pytest.raises(wp.FormatError, match="'z', which is complex128"):
        wp.save({"z": np.ones(1, complex)}, tmp_path / "a.safetensors")
    with pytest.raises(wp.FormatError, match="reserves"):
        wp.save({"__metadata__": np.ones(1)}, tmp_path / "a.safetensors")
