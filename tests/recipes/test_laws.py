"""Random chains of ops against plain NumPy, and there and back again."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import weightport as wp
from tests.recipes.helpers import assert_same_bits, rules

# Each step takes a way to draw and the group so far, and returns an op with the group that NumPy makes.


def an_axis(draw, array, extra=0):
    return draw(st.integers(-array.ndim - extra, array.ndim + extra - 1))


def a_divisor(draw, size):
    return draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))


def transpose(draw, group):
    axes = draw(st.permutations(range(group[0].ndim)))
    return {"transpose": axes}, [array.transpose(axes) for array in group]


def flip(draw, group):
    axis = an_axis(draw, group[0])
    return {"flip": axis}, [np.flip(array, axis) for array in group]


def reshape(draw, group):
    rows = a_divisor(draw, np.gcd.reduce([array.size for array in group]).item())
    return {"reshape": [rows, -1]}, [array.reshape(rows, -1) for array in group]


def rearrange(draw, group):
    size = a_divisor(draw, np.gcd.reduce([len(array) for array in group]).item())
    names = ["n", "m", *"abcdefghijk"[: group[0].ndim - 1]]
    order, seam = draw(st.permutations(range(len(names)))), draw(st.integers(1, len(names)))
    new = [names[axis] for axis in order]
    pattern = f"(n m) {' '.join(names[2:])} -> ({' '.join(new[:seam])}) {' '.join(new[seam:])}"
    moved = [array.reshape(size, -1, *array.shape[1:]).transpose(order) for array in group]
    return {"rearrange": {"pattern": pattern, "sizes": {"n": size}}}, [a.reshape(-1, *a.shape[seam:]) for a in moved]


def repeat(draw, group):
    return {"repeat": "a ... -> (a 2) ..."}, [array.repeat(2, 0) for array in group]


def pad(draw, group):
    before, size = draw(st.integers(0, 2)), max(map(len, group)) + 2
    padded = [np.zeros((size, *array.shape[1:]), array.dtype) for array in group]
    for out, array in zip(padded, group, strict=True):
        out[before : before + len(array)] = array
    return {"pad": {"before": before, "size": size}}, padded


def reorder(draw, group):
    order = draw(st.permutations(range(len(group))))
    return {"reorder": order}, [group[position] for position in order]


def only(draw, group):
    member = draw(st.integers(0, len(group) - 1))
    return {"flip": {"axes": 0, "only": member}}, [a[::-1] if i == member else a for i, a in enumerate(group)]


def join_or_part(draw, group):
    first = group[0]
    if len(group) == 1:
        axis = an_axis(draw, first)
        cut = draw(st.integers(1, first.shape[axis]))
        if cut < first.shape[axis]:
            return {"split": {"axis": axis, "sizes": [cut, -1]}}, np.split(first, [cut], axis)
    elif all(array.shape == first.shape for array in group) and draw(st.booleans()):
        axis = an_axis(draw, first, extra=1)
        return {"stack": axis}, [np.stack(group, axis)]
    else:
        for axis in range(first.ndim):
            if len({array.shape[:axis] + array.shape[axis + 1 :] for array in group}) == 1:
                return {"concat": axis}, [np.concatenate(group, axis)]
    return flip(draw, group)


def cut(draw, group):
    start, step = draw(st.integers(0, min(map(len, group)) - 1)), draw(st.sampled_from([1, 2, -1]))
    return {"slice": {"start": start, "step": step}}, [array[start::step] for array in group]


REVERSIBLE = [transpose, flip, reshape, rearrange, rearrange, repeat, pad, reorder, only, join_or_part, join_or_part]


@st.composite
def conversions(draw, steps):
    """A source, a recipe for it, and what NumPy makes of it."""
    dtype = np.dtype(draw(st.sampled_from([np.uint8, ml_dtypes.bfloat16, np.float32, np.complex64])))
    rest, random = draw(st.lists(st.integers(1, 4), max_size=2)), np.random.default_rng(0)
    shapes = [(rows, *rest) for rows in draw(st.lists(st.sampled_from([2, 4, 6]), min_size=1, max_size=3))]
    group = [np.frombuffer(random.bytes(np.prod(shape) * dtype.itemsize), dtype).reshape(shape) for shape in shapes]
    source, ops = {f"in.{member}": array for member, array in enumerate(group)}, []
    for step in draw(st.lists(st.sampled_from(steps), min_size=1, max_size=5)):
        op, group = step(draw, group)
        ops.append(op)
    target = {f"out.{member}": array for member, array in enumerate(group)}
    return source, rules({"from": list(source), "to": list(target), "ops": ops}), target


@settings(max_examples=150)
@given(conversions([*REVERSIBLE, cut]))
def test_chains_of_ops_agree_with_numpy(conversion):
    source, recipe, target = conversion
    with tempfile.TemporaryDirectory() as folder:
        wp.save(source, Path(folder, "source.safetensors"))
        with recipe.plan(Path(folder, "source.safetensors")).checkpoint as converted:
            assert_same_bits(converted, target)


@settings(max_examples=150)
@given(conversions(REVERSIBLE))
def test_the_saved_inverse_restores_every_bit(conversion):
    source, recipe, _ = conversion
    back = wp.Recipe.from_text(recipe.inverse().text).plan(recipe.plan(source).checkpoint)
    assert_same_bits(back.checkpoint, source)
    assert not back.lossy
    assert "weightport.recipe" not in back.checkpoint.metadata


@given(st.sets(st.lists(st.sampled_from(["module", "trunk", "a", "b", "0", "12"]), max_size=4).map(tuple), min_size=1))
def test_names_come_back_whatever_took_them(paths):
    names = sorted(".".join([*path, f"t{i}", "gamma" if i % 2 else "weight"]) for i, path in enumerate(sorted(paths)))
    source = {name: np.full(2, position) for position, name in enumerate(names)}
    recipe = rules(
        {"from": "a.{p...}.{weight|gamma}", "to": "{p...}.weight", "ops": [{"pad": {"after": 1}}], "optional": True},
        {"from": "{p...}.gamma", "to": "{p...}.weight", "optional": True},
        strip=["module."],
        replace={"trunk": "", "a.b": "b"},
        otherwise="keep",
    )
    assert_same_bits(recipe.inverse().plan(recipe.plan(source).checkpoint).checkpoint, source)
