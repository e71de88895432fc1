import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import weightport as wp


@pytest.fixture
def written(tmp_path):
    """Saves a value with weightport, and loads it in torch's safe and mapped mode."""

    def save_and_load(value, **options):
        wp.save(value, tmp_path / "out.pt", **options)
        assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
        return torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)

    return save_and_load


def test_every_dtype_loads_aligned(written, assert_same, every_dtype, tmp_path):
    tensors = every_dtype | {"empty": torch.ones(2, 0), "scalar": torch.tensor(3), "large": torch.randn(1100, 1001).T}
    loaded = written(tensors)
    assert_same(wp.open(tensors), loaded)
    assert_same(wp.open(tmp_path / "out.pt"), tensors)
    assert all(tensor.data_ptr() % 64 == 0 and tensor.is_contiguous() for tensor in loaded.values())


def test_float4_round_trips(written, tmp_path):
    codes = torch.arange(6, dtype=torch.uint8).reshape(2, 3)
    torch.save(codes.view(torch.float4_e2m1fn_x2), tmp_path / "in.pt")
    loaded = written(wp.open(tmp_path / "in.pt"))
    assert loaded.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(loaded.view(torch.uint8), codes)


def test_arrays_that_are_not_contiguous(written):
    a = np.arange(6).reshape(2, 3)
    arrays = {
        "t": a.T,
        "step": a[:, ::2],
        "back": a[::-1],
        "wide": np.broadcast_to(a, (2, 2, 3)),
        "big": a.astype(">f4"),
    }
    for name, tensor in written(arrays).items():
        np.testing.assert_array_equal(tensor.numpy(), arrays[name])


def test_the_tree_and_its_extras_are_kept(written, tmp_path):
    plain = {"n": [-1, 255, 256, 2**31, -(2**80)], "f": float("inf"), "s": "é", "b": b"\xff", "e": b"", "z": 1j}
    plain |= {"set": {1}, "none": None, "yes": True, "empty": ({}, [], ()), ("a", 1): list(range(2500))}
    torch.save({"a.b": [torch.ones(1), (torch.zeros(1), 5)], 7: plain}, tmp_path / "in.pt")
    loaded = written(wp.open(tmp_path / "in.pt"))
    assert loaded == {"a.b": [torch.ones(1), (torch.zeros(1), 5)], 7: plain}


def test_a_model_and_a_flat_file_both_become_a_state_dict(written, tmp_path):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    wp.save(model, tmp_path / "flat.safetensors")
    for source in (model, wp.open(tmp_path / "flat.safetensors")):
        fresh = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
        fresh.load_state_dict(written(source))
        assert torch.equal(fresh[0].weight, model[0].weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tied_weights_are_stored_once_and_stay_tied(written, tmp_path, dtype):
    w = torch.randn(4, 4)
    torch.save({"embed": w, "head": w.detach(), "transposed": w.T}, tmp_path / "in.pt")
    loaded = written(wp.open(tmp_path / "in.pt"), dtype=dtype)
    assert loaded["embed"].data_ptr() == loaded["head"].data_ptr()
    assert torch.equal(loaded["transposed"], w.T.to(dtype))


@pytest.mark.parametrize("size", [10, 3850, 5000, 59_000, 200_000])
def test_metadata_round_trips_unseen_by_torch(written, tmp_path, size):
    metadata = {"note": "PK\5\6" + "x" * size}
    assert list(written({"w": np.ones(2)}, metadata=metadata)) == ["w"]
    assert wp.open(tmp_path / "out.pt").metadata == metadata


def test_only_files_from_torch_claim_its_layouts(written, tmp_path):
    torch.save(written({"w": np.ones(2)}), tmp_path / "theirs.pt")
    assert wp.open(tmp_path / "theirs.pt").metadata == {"weightport.convention": "torch"}
    assert wp.open(tmp_path / "out.pt").metadata.get("weightport.convention") != "torch"


def test_a_type_that_torch_lacks_is_refused(tmp_path):
    with pytest.raises(wp.WeightportError, match=r"cannot hold 'a\.w', which is float8_e3m4"):
        wp.save({"a": {"w": np.ones(2, ml_dtypes.float8_e3m4)}}, tmp_path / "out.pt")
    assert not list(tmp_path.iterdir())
