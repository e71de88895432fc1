import ml_dtypes
import numpy as np
import pytest
from einops import rearrange
from hypothesis import given
from hypothesis import strategies as st

from weightport.comparison.arrays.layouts import align, layouts
from weightport.comparison.arrays.numerics import relative_error


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("shape", "pattern", "sizes"),
    [
        ((2, 6, 6, 6), "n c h w -> n h w c", {}),
        ((1, 8, 4, 4), "1 c h w -> (h w) c", {}),
        ((2, 5, 24), "b t (h d) -> b h t d", {"h": 3}),
        ((2, 3, 5, 8), "b h t d -> b t (h d)", {}),
        ((2, 5, 24), "b t c -> (t b) c", {}),
        ((2, 5, 24), "b t (h two d) -> b t (h d two)", {"h": 3, "two": 2}),
        ((2, 3, 5, 8), "b h t (d two) -> b t h (two d)", {"two": 2}),
    ],
)
def test_finds_a_rearrangement(shape, pattern, sizes):
    source = normal(*shape)
    target = rearrange(source, pattern, **sizes)
    found = align(source, target)
    assert found.error == 0
    restored = np.zeros_like(source)
    found.layout.put(target, into=restored)
    assert np.array_equal(restored, source)


@pytest.mark.parametrize(
    "cut",
    [
        lambda fused: fused[..., 32:40],
        lambda fused: fused.reshape(2, 5, 4, 3, 4)[..., 1, :].reshape(2, 5, 16),
        lambda fused: rearrange(fused[..., 16:32], "b t (h two d) -> b t (h d two)", h=2, two=2),
        lambda fused: fused[1],
        lambda fused: fused[:, -1],
    ],
)
def test_finds_a_part(cut):
    fused = normal(2, 5, 48)
    assert align(fused, cut(fused)).error == 0


def test_finds_a_layout_through_rounding():
    source = normal(2, 6, 6, 6)
    assert align(source, source.transpose(0, 2, 3, 1).astype(ml_dtypes.bfloat16)).error < 0.003


def test_unrelated_arrays_get_the_usual_layout():
    found = align(normal(2, 8, 5, 5), normal(2, 5, 5, 8, seed=1))
    assert found.layout.axes == (0, 2, 3, 1)
    assert found.error > 1


def test_a_larger_target_has_no_layout():
    assert align(normal(3), normal(4)) is None


shapes = st.lists(st.sampled_from([1, 2, 3, 4, 6]), max_size=4).map(tuple)


@given(shapes, shapes)
def test_locate_agrees_with_apply(source, target):
    numbered = np.arange(np.prod(source, dtype=int)).reshape(source)
    for layout in layouts(source, target):
        moved = layout.apply(numbered).ravel()
        assert np.array_equal(layout.locate(np.arange(moved.size)), moved)


@pytest.mark.parametrize(
    ("first", "second", "error"),
    [
        ([3.0, 4.0], [3.0, 4.0], 0),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([3.0, 4.0], [3.0, 3.0], 0.2),
        ([3.0, 4.0, -np.inf], [3.0, 3.0, -1e9], 0.2),
        ([3e30, 4e30], [3e30, 3e30], 0.2),
        ([1.0, np.nan], [1.0, np.nan], np.inf),
        ([1.0, 2.0], [1.0, np.inf], np.inf),
        ([100_000, 5], [100_000, 6], 1),
    ],
)
def test_relative_error(first, second, error):
    assert relative_error(np.array(first), np.array(second)) == pytest.approx(error)
