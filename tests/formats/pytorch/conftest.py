import pytest
import torch

import weightport as wp


def _bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return torch.empty(plain.shape, dtype=plain.dtype).copy_(plain).reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.fixture
def assert_same():
    """Asserts that a checkpoint has exactly these torch tensors, bit for bit."""

    def check(checkpoint, tensors):
        assert set(checkpoint) == set(tensors)
        for name, tensor in tensors.items():
            array = checkpoint[name].numpy()
            assert (array.shape, f"torch.{array.dtype.name}") == (tuple(tensor.shape), str(tensor.dtype)), name
            assert array.tobytes() == _bits(tensor), name

    return check


@pytest.fixture(params=["torch-zip", "torch-legacy"])
def saved(request, tmp_path):
    """Saves a value with torch, in each of its two formats, and opens it with weightport."""

    def save_and_open(value, **options):
        path = tmp_path / "saved.pt"
        torch.save(value, path, _use_new_zipfile_serialization=request.param == "torch-zip", **options)
        checkpoint = wp.open(path)
        assert checkpoint.format == request.param
        return checkpoint

    return save_and_open


@pytest.fixture
def every_dtype():
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64 "
    names += "complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
    return {name: torch.arange(1.0, 16).reshape(3, 5).to(getattr(torch, name)) for name in names.split()}
