import ml_dtypes
import numpy as np
import pytest
import torch

import weightport as wp
from weightport.tensors.casts import cast, cast_weights
from weightport.tensors.strided import InMemory

FLOATS = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def converted(values, dtype, overflow="error"):
    return cast(InMemory(values), dtype, "w", overflow).numpy()


def patterns(name):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if dtype.itemsize <= 2:
        return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**32, 300_000, np.uint32)
    ties = (bits & 0xFFFF0000) | 0x8000, (bits & 0xFFFFE000) | 0x1000
    usual = (rng.standard_normal(300_000) * 10.0 ** rng.integers(-9, 5, 300_000)).astype(dtype)
    with np.errstate(invalid="ignore"):
        return np.concatenate([np.concatenate([bits, *ties]).view(np.float32).astype(dtype), usual])


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_rounding_equals_torch(source, target):
    values = patterns(source)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    fits = np.isnan(wide) | (np.abs(wide) <= float(ml_dtypes.finfo(getattr(ml_dtypes, target, target)).max))
    wanted = torch.from_numpy(wide[fits]).to(getattr(torch, target)).double().numpy()
    with np.errstate(invalid="ignore"):
        found = converted(values[fits], target).astype(np.float64)
    np.testing.assert_array_equal(found, wanted)
    assert np.array_equal(np.signbit(found[found == 0]), np.signbit(wanted[wanted == 0]))


@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_every_pattern_rounds_to_float16_among_ordinary_weights_too(source):
    odd = patterns(source)[::7] if source == "float32" else patterns(source)
    with np.errstate(invalid="ignore"):
        odd = odd[~(np.abs(odd.astype(np.float32)) >= 65520)]
        values = np.ones((len(odd), 64 if source == "bfloat16" else 8), odd.dtype)
        values[:, 0] = odd
        np.testing.assert_array_equal(converted(values, "float16"), values.astype(np.float32).astype(np.float16))
    values[-1, -1] = 65520  # The least that rounds to infinity.
    with pytest.raises(wp.CastError):
        converted(values, "float16")


def test_l3_overflow_names_the_tensor_and_its_largest_magnitude(tmp_path):
    values = np.ones(3_000_000, np.float32)
    values[[5, 6, -1]] = 66000, -np.inf, -70000
    with pytest.raises(wp.CastError, match=r"'head.w' does not fit float16.* 70000\b"):
        wp.save({"head": {"w": values}}, tmp_path / "a.safetensors", dtype="float16")
    assert not list(tmp_path.iterdir())


def test_l3_infinities_and_nans_that_were_there_pass():
    values = np.array([1, -np.inf, np.inf, np.nan], np.float32)
    for dtype in ("float16", "bfloat16", "float8_e5m2"):
        np.testing.assert_array_equal(converted(values, dtype).astype(np.float32), values)


@pytest.mark.parametrize(
    ("values", "dtype", "clamped"),
    [
        (np.float32([1, 7e4, -7e4]), "float16", [1, 65504, -65504]),
        (np.array([1, -1e5], ml_dtypes.bfloat16), "float16", [1, -65504]),
        (np.float32([np.finfo(np.float32).min]), "bfloat16", [float(ml_dtypes.finfo(ml_dtypes.bfloat16).min)]),
        (np.float64([1e300]), "float32", [np.finfo(np.float32).max]),
        (np.float32([500, -np.inf]), "float8_e4m3fn", [448, -448]),
        (np.int64([2**40 + 5, -3]), "int32", [2**31 - 1, -3]),
        (np.int8([-1, 4]), "uint64", [0, 4]),
        (np.uint64([2**63]), "int64", [2**63 - 1]),
        (np.int32([100_000]), "float16", [65504]),
        (np.uint8([0, 1, 2]), "bool", [0, 1, 1]),
    ],
)
def test_what_does_not_fit_is_refused_or_clamped(values, dtype, clamped):
    with pytest.raises(wp.CastError, match="does not fit"):
        converted(values, dtype)
    assert converted(values, dtype, "saturate").tolist() == clamped


@pytest.mark.parametrize(("source", "target"), [("float32", "int32"), ("complex64", "float32"), ("float16", "bool")])
def test_casts_that_drop_part_of_every_value_are_refused_before_reading(source, target):
    with pytest.raises(wp.CastError, match="would lose"):
        cast(InMemory(np.ones(2, source)), target, "w")


def test_dtype_leaves_integers_complex_float8_and_scales_alone():
    one = np.ones(2, np.float32)
    arrays = {
        "q.weight": one.astype(ml_dtypes.float8_e4m3fn),
        "q.weight_scale_inv": one,
        "q.input_scale": one,
        "q.weight_quantizer.scale": one,
        "q.bias": one,
        "norm.scale": one,
        "ids": np.arange(2),
        "freqs": one.astype(np.complex64),
    }
    assert set(cast_weights({name: InMemory(a) for name, a in arrays.items()}, "BF16")) == {"q.bias", "norm.scale"}


@pytest.mark.parametrize(
    ("weight", "dtype", "kept"),
    [
        ("weight", np.uint8, ["weight.absmax", "weight.quant_map", "weight.nested_absmax"]),  # bitsandbytes, 4 bits
        ("weight", np.int8, ["SCB"]),  # bitsandbytes, 8 bits
        ("weight_packed", np.int32, ["weight_scale", "weight_zero_point"]),  # compressed-tensors
        ("qweight", np.int32, ["scales"]),  # GPTQ and AWQ
        ("weight", np.uint32, ["scales", "biases"]),  # MLX
    ],
)
def test_dtype_leaves_the_scales_of_integer_weights_alone(weight, dtype, kept):
    arrays = {f"q.{name}": np.ones(2, np.float32) for name in [*kept, "bias"]}
    arrays |= {f"q.{weight}": np.ones((2, 2), dtype), "attn.index": np.ones((2, 2), int), "attn.scale": np.ones(2)}
    assert set(cast_weights({name: InMemory(a) for name, a in arrays.items()}, "bfloat16")) == {"q.bias", "attn.scale"}
