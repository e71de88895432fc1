import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import weightport as wp


def test_each_kind_of_difference_is_told():
    one = np.ones((2, 3), np.float32)
    a = {"same": one, "only_a": one, "shape": one, "dtype": one, "values": one}
    b = {
        "same": one,
        "only_b": one,
        "shape": one.T,
        "dtype": one.astype(ml_dtypes.bfloat16),
        "values": one + one * np.eye(2, 3, dtype="f4"),
    }
    result = wp.diff(a, b)
    assert not result
    assert {name: found.kind for name, found in result.differences.items()} == {
        "only_a": "missing",
        "only_b": "missing",
        "shape": "shape",
        "dtype": "dtype",
        "values": "values",
    }
    assert "values: 2 of 6 values differ, largest error 1" in str(result)


@pytest.mark.parametrize(
    ("a", "b", "tolerance", "error"),
    [
        ([np.nan, np.inf, 0.0], [np.nan, np.inf, -0.0], {}, None),
        ([np.nan], [1.0], {"atol": 1e9}, np.inf),
        ([1.0], [np.inf], {"rtol": 1}, np.inf),
        ([2**62], [2**62 + 1], {}, 1),
        (np.uint8([1]), np.uint8([3]), {"atol": 1}, 2),
        ([True], [False], {}, 1),
        ([1j], [2j], {}, 1),
        ([100.0], [101.0], {"rtol": 0.01}, None),
        ([100.0], [102.0], {"rtol": 0.01}, 2),
        (np.float16([1]), np.float32([1]), {"atol": 0}, None),
    ],
)
def test_values(a, b, tolerance, error):
    result = wp.diff({"w": np.array(a)}, {"w": np.array(b)}, **tolerance)
    assert (None if result.ok else result.differences["w"].max_error) == error


def test_one_changed_element_of_a_large_tensor_is_found():
    a = np.zeros((3000, 1000), np.float32)
    b = np.asfortranarray(a)
    b[-1, -1] = 1e-30
    assert wp.diff({"w": a}, {"w": b}).differences["w"].count == 1


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, np.complex64])
def test_verify_counts_values_that_are_not_finite(tmp_path, dtype):
    bad = np.zeros(3_000_000, dtype)
    bad[[0, 7, -1]] = np.nan, -np.inf, np.nan
    wp.save({"bad": bad, "good": np.ones(3, dtype), "ids": np.arange(3)}, tmp_path / "a.safetensors")
    result = wp.verify(tmp_path / "a.safetensors")
    assert (bool(result), result.nan, result.infinite, result.checksummed) == (False, {"bad": 2}, {"bad": 1}, 3)


def test_a_callers_checkpoint_stays_open(tmp_path):
    wp.save({"w": np.ones(3)}, tmp_path / "a.safetensors")
    checkpoint = wp.open(tmp_path / "a.safetensors")
    assert wp.verify(checkpoint) and wp.diff(checkpoint, checkpoint) and wp.convert(checkpoint, tmp_path / "b")
    assert checkpoint["w"].numpy().tolist() == [1, 1, 1]


def test_more_shards_than_a_process_may_open_at_first(tmp_path):
    wp.save({f"w{i}": np.full(2, i) for i in range(150)}, tmp_path, max_shard_size=16)
    code = "import resource as r, weightport as wp; r.setrlimit(r.RLIMIT_NOFILE, (128, 1024)); print(wp.verify('.'))"
    said = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert "150 tensors, 150 checksums match" in said.stdout, said.stderr


def test_one_fault_among_many_tiny_tensors_is_pinned_on_its_own():
    a = {f"w{i}": np.full(i % 5, i, ["f4", "f2", "i1"][i % 3]) for i in range(120)}
    b = {**a, "w52": np.array([52, np.inf], "f2")}
    assert {name: each.count for name, each in wp.diff(a, b).differences.items()} == {"w52": 1}
    assert wp.verify(b).infinite == {"w52": 1}
