import re
from dataclasses import dataclass

import einops
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import weightport as wp
from tests.recipes.helpers import assert_same_bits, counting, headers, recipe, rules, without_record
from weightport.core.dtypes import PACKED_FLOAT4
from weightport.recipes import apply_ops
from weightport.recipes.ops import OPS
from weightport.tensors.derived import Packed

A, B, C = counting(4, 6), counting(2, 6, start=100), counting(2, 3, 4)


def applied(ops, *arrays, outputs=1):
    return [tensor.numpy() for tensor in apply_ops(ops, list(wp.open(list(arrays)).values()), outputs)]


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("transpose", [A], [A.T]),
        ({"transpose": [-1, 0, 1]}, [C], [C.transpose(2, 0, 1)]),
        ({"reshape": ["shape[0] // 2", -1]}, [A], [A.reshape(2, 12)]),
        ({"flip": [0, -1]}, [C], [C[::-1, :, ::-1]]),
        ({"rearrange": "a ... -> ... 1 a"}, [C], [einops.rearrange(C, "a ... -> ... 1 a")]),
        ({"rearrange": "a ... -> (...) a"}, [C], [C.reshape(2, 12).T]),
        ({"rearrange": "(2 a) b -> (a 2) b"}, [A], [A[[0, 2, 1, 3]]]),
        ({"repeat": "a b -> (a 3) b"}, [B], [B.repeat(3, 0)]),
        ({"repeat": {"pattern": "a b -> (n a) b", "sizes": {"n": "shape[0] + 1"}}}, [B], [np.tile(B, (3, 1))]),
        ({"slice": {"axis": 1, "start": 1, "stop": -1, "step": 2}}, [A], [A[:, 1:-1:2]]),
        ({"slice": {"index": -1}}, [A], [A[-1]]),
        ({"pad": {"axis": 1, "before": 1, "after": 2}}, [A], [np.pad(A, [(0, 0), (1, 2)])]),
        ({"pad": {"size": 5}}, [B], [np.pad(B, [(0, 3), (0, 0)])]),
        ({"concat": 0}, [A, B], [np.concatenate([A, B])]),
        ({"split": 1}, [A], np.split(A, 3, 1)),
        ({"split": {"sizes": [1, -1, "shape[0] // 4"]}}, [A], np.split(A, [1, 3])),
        ({"stack": -1}, [A, -A], [np.stack([A, -A], -1)]),
        ({"unstack": 1}, [C], list(C.swapaxes(0, 1))),
        ({"reorder": [2, 0, 1]}, [A, B, C], [C, A, B]),
        ({"transpose": {"only": 1}}, [C, A], [C, A.T]),
        ({"cast": "bf16"}, [A], [A.astype(ml_dtypes.bfloat16)]),
        ({"scale": "shape[1] ** -0.5"}, [A], [A * 6**-0.5]),
        ({"shift": -1}, [A.astype(np.float16)], [(A - 1).astype(np.float16)]),
        ({"sum": 1}, [C], [C.sum(1)]),
        ({"sum": 0}, [A[0]], [A[0].sum()]),
        ("sum", [A, 2 * A], [3 * A]),
        ({"mean": -1}, [C], [C.mean(-1)]),
        ({"init": "ones"}, [A.astype(np.int8)], [np.ones((4, 6), np.int8)]),
    ],
)
def test_each_op_agrees_with_numpy(op, inputs, expected):
    for found, wanted in zip(applied([op], *inputs, outputs=len(expected)), expected, strict=True):
        assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "outputs", "message"),
    [
        ("transpose", [C], 1, "(float32 [2, 3, 4]): it is no matrix"),
        ({"transpose": [0, 0]}, [A], 1, "does not name each"),
        ({"rearrange": "a b -> b a"}, [C], 1, "for rank 2"),
        ({"rearrange": "(3 a) b -> a 3 b"}, [A], 1, "axis 0 has size 4, which is not a multiple of 3"),
        ({"rearrange": "(h d) b -> h d b"}, [A], 1, "needs the size of h or d"),
        ({"rearrange": "a b -> a"}, [A], 1, "'b' is on one side"),
        ({"rearrange": "a b"}, [A], 1, "needs one arrow"),
        ({"rearrange": "(a b -> a b"}, [A], 1, "malformed"),
        ({"slice": {"stop": 5}}, [A], 1, "axis 0 has only 4 entries"),
        ({"slice": {"axis": 0}}, [A], 1, "either an index"),
        ({"slice": {"start": "1 / 2"}}, [A], 1, "whole number"),
        ({"pad": {"size": 3}}, [A], 1, "cannot make it smaller"),
        ({"pad": {"after": 10**17}}, [A], 1, "impossible shape"),
        ({"concat": 1}, [A, B], 1, "annot join"),
        ({"concat": {"sizes": [3, 3]}}, [A, B], 1, "the sizes [4, 2], not [3, 3]"),
        ({"concat": 2}, [A, B], 1, "no axis 2"),
        ({"split": 0}, [A], 3, "4 does not divide into 3"),
        ({"split": {"sizes": [1, 2]}}, [A], 2, "do not make up 4"),
        ({"unstack": 0}, [A], 3, "4 entries for 3 names"),
        ({"scale": 2}, [A.astype(int)], 1, "computes with floats"),
        ({"scale": float("nan")}, [A], 1, "not a finite number"),
        ({"cast": "float33"}, [A], 1, "not a tensor dtype"),
        ({"init": {"kind": "normal", "shape": [10**6, 10**6]}}, [A], 1, "draws at most"),
        ("weight_norm", [C, C[:, :1]], 1, "the gain comes first"),
        ("transpose", [A, B], 1, "2 tensors for 1 name"),
        ("tranpose", [A], 1, "Did you mean 'transpose'?"),
        ({"concat": {"axes": 0}}, [A, B], 1, "Did you mean 'axis'?"),
        ({"concat": "rows"}, [A, B], 1, "Expected `int`"),
        ({"concat": {"only": [0, 1]}}, [A, B], 1, "cannot have `only`"),
        ({"flip": {"axes": 0, "only": 2}}, [A, B], 2, "some of the 2 tensors"),
        ({"concat": 0, "transpose": None}, [A, B], 1, "its own list item"),
    ],
)
def test_what_an_op_cannot_take_is_found_from_headers(op, inputs, outputs, message):
    tensors = [wp.Tensor(tensor.shape, tensor.type) for tensor in wp.open(inputs).values()]
    with pytest.raises(wp.RecipeError, match="rule 1: .*" + re.escape(message)):
        apply_ops([op], tensors, outputs)


@pytest.mark.parametrize(("dtype", "factor"), [(np.float16, 1e4), (np.float32, 9e37)])
def test_arithmetic_refuses_to_overflow(dtype, factor):
    with pytest.raises(wp.CastError):
        applied([{"scale": factor}], A.astype(dtype))


def test_a_cast_is_reported_and_follows_the_overflow_option():
    narrow = rules({"from": "w", "ops": [{"cast": "to"}]}, params={"to": "float16"})
    source = {"w": np.array([1, 1e6], np.float32)}
    with pytest.raises(wp.CastError, match="'w' does not fit float16"):
        narrow.plan(source).checkpoint.arrays()
    plan = narrow.plan(source, overflow="saturate")
    assert plan.report.cast == ["w"]
    assert plan.checkpoint["w"].numpy().tolist() == [1, 65504]


def test_normal_values_follow_the_seed_and_differ_between_layers():
    init = {"kind": "normal", "std": 0.02, "seed": "seed"}
    fresh = rules({"from": "l.{i}", "to": "new.{i}", "ops": [{"init": init}]}, params={"seed": 0})
    source = headers({"l.0": (90, 100), "l.1": (90, 100)}, "float16")
    plan = fresh.plan(source)
    assert (plan.report.initialized, plan.report.dropped) == (["new.0", "new.1"], ["l.0", "l.1"])
    first, second = plan.checkpoint.arrays().values()
    assert first.dtype == np.float16
    assert first.astype(float).std() == pytest.approx(0.02, rel=0.03)
    assert not np.array_equal(first, second)
    assert_same_bits(fresh.plan(source).checkpoint, plan.checkpoint)
    assert not np.array_equal(fresh.plan(source, {"seed": 1}).checkpoint["new.0"], first)


EXPERTS = {
    f"l.{i}.e.{e}.{w}": counting(2, 3, start=100 * i + 10 * e) * s
    for i in (1, 3)
    for e in range(11)
    for w, s in [("g", 1), ("u", -1)]
}


@pytest.mark.parametrize("stack", [{"over": "e"}, 0])
def test_experts_are_fused_and_stacked_in_numeric_order(stack):
    moe = rules({"from": "l.{i}.e.{e}.{g,u}", "to": "l.{i}.gu", "ops": [{"concat": 0}, "transpose", {"stack": stack}]})
    stacked = moe.plan(dict(sorted(EXPERTS.items()))).checkpoint
    expected = [np.concatenate([EXPERTS[f"l.3.e.{e}.g"], EXPERTS[f"l.3.e.{e}.u"]]).T for e in range(11)]
    assert_array_equal(stacked["l.3.gu"], np.stack(expected))
    assert_same_bits(moe.inverse().plan(without_record(stacked)).checkpoint, EXPERTS)


@pytest.mark.parametrize("expert", [0, 4, 10])
def test_a_stack_with_a_tensor_missing_is_refused(expert):
    moe = rules({"from": "l.{i}.e.{e}.{w}", "to": "l.{i}.{w}", "ops": [{"stack": {"over": "e"}}]})
    with pytest.raises(wp.RecipeError, match=f"'l.3.e.[01].u' has no tensor for e={expert}"):
        moe.plan({name: array for name, array in EXPERTS.items() if name != f"l.3.e.{expert}.u"})


def test_ragged_stacks_are_allowed_on_request():
    stages = rules({"from": "{s}.{b}", "to": "{s}", "ops": [{"stack": {"over": "b", "ragged": True}}]})
    assert [t.shape for t in stages.plan({"a.0": B, "a.1": B, "b.0": A}).checkpoint.values()] == [(2, 2, 6), (1, 4, 6)]


@pytest.mark.parametrize("op", [{"concat": 0}, {"stack": 0}, "sum"])
def test_packed_tensors_can_be_renamed_but_not_joined(op):
    packed = Packed(wp.open({"w": np.zeros(4, np.uint8)})["w"], (2, 4), PACKED_FLOAT4)
    assert apply_ops([], [packed]) == [packed]
    with pytest.raises(wp.RecipeError):
        apply_ops([op], [packed, packed])


def test_python_callers_can_add_an_op(tmp_path, monkeypatch):
    @dataclass(frozen=True)
    class Roll(wp.Op):
        name = "roll"
        by: int

        def apply(self, tensor, context):
            return self.computed(lambda values: np.roll(values, self.by), tensor)

        def inverse(self):
            return Roll(-self.by)

    rolling = rules({"from": "w", "ops": [Roll(2)]})
    assert_array_equal(rolling.plan({"w": A}).checkpoint["w"], np.roll(A, 2))
    assert_array_equal(rolling.inverse().plan({"w": A}).checkpoint["w"], np.roll(A, -2))
    with pytest.raises(wp.RecipeError, match="cannot be saved"):
        rolling.save(tmp_path / "roll.yaml")
    with pytest.raises(wp.RecipeError, match="no op 'roll'"):
        recipe("rules: [{from: w, ops: [roll: 2]}]")

    monkeypatch.setitem(OPS, "roll", Roll)  # So that it is gone afterwards.
    wp.Op.register(Roll)
    assert_array_equal(recipe(rolling.text).plan({"w": A}).checkpoint["w"], np.roll(A, 2))


@pytest.mark.parametrize(
    ("arguments", "head"),
    [({}, [0, 3, 1, 4, 2, 5]), ({"stop": 4}, [0, 2, 1, 3, 4, 5]), ({"start": 2}, [0, 1, 2, 4, 3, 5])],
)
def test_interleave_pairs_up_the_halves_of_each_head(arguments, head):
    source = {"w": counting(2, 12, 3)}
    pairing = rules({"from": "w", "ops": [{"interleave": {"size": 6, "axis": 1, **arguments}}]})
    paired = pairing.plan(source).checkpoint
    assert_same_bits(paired, {"w": source["w"][:, [*head, *np.add(head, 6)]]})
    assert_same_bits(pairing.inverse().plan(without_record(paired)).checkpoint, source)


def test_copies_that_differ_refuse_a_load_before_it_writes():
    repeating = rules({"from": "a"}, {"from": "b", "ops": [{"repeat": "n -> 2 n"}]})
    model = torch.nn.ParameterDict({"a": torch.zeros(3), "b": torch.zeros(3)})
    with pytest.raises(wp.RecipeError, match="no longer equal"):
        wp.load({"a": counting(3), "b": counting(2, 3)}, into=model, recipe=repeating.inverse())
    assert not model["a"].any()
