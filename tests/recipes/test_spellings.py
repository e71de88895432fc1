"""What people write before they have read the manual."""

import pytest

import weightport as wp
from tests.recipes.helpers import assert_same_bits, counting, named, recipe, rules, shapes_of
from weightport.recipes.ops import parse_op


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"concat": {"dim": 1}}, {"concat": 1}),
        ({"flip": {"axis": 1}}, {"flip": 1}),
        ({"slice": {"dim": 1, "end": 2}}, {"slice": {"axis": 1, "stop": 2}}),
        ({"scale": {"factor": 2}}, {"scale": 2}),
        ({"pad": {"to": 8}}, {"pad": {"size": 8}}),
        ({"split": [2, 1]}, {"split": {"sizes": [2, 1]}}),
        ({"stack": "i"}, {"stack": {"over": "i"}}),
    ],
)
def test_other_libraries_words(written, meant):
    assert parse_op(written) == parse_op(meant)


@pytest.mark.parametrize("arguments", [{"axes": 0, "dim": 1}, {"axis": 0, "dim": 1}])
def test_an_argument_under_two_names_is_refused(arguments):
    with pytest.raises(wp.WeightportError, match="dim"):
        parse_op({"flip": arguments})


def test_an_axis_size_needs_no_declaration():
    split = rules({"from": "w", "ops": [{"rearrange": "(heads d) in -> heads in d"}]})
    source = {"w": counting(6, 4)}
    made = split.plan(source, {"heads": 2}).checkpoint
    assert shapes_of(made) == {"w": (2, 4, 3)}
    assert_same_bits(split.inverse().plan(made).checkpoint, source)
    with pytest.raises(wp.WeightportError, match="no param 'head'"):
        split.plan(source, {"head": 2})


@pytest.mark.parametrize("prefix", ["model/", "model_", "params:", "a.b/"])
def test_a_prefix_may_end_in_another_separator(prefix):
    stripping, source = rules(strip=[prefix], otherwise="keep"), {f"{prefix}x.w": counting(2), "models.w": counting(3)}
    made = stripping.plan(source).checkpoint
    assert list(made) == ["x.w", "models.w"]
    assert_same_bits(stripping.inverse().plan(made).checkpoint, source)


def test_keys_with_nothing_after_them():
    assert list(recipe("params:\nrules:\n- from: w\n  to: v\n  ops:\n").plan(named("w")).checkpoint) == ["v"]


def test_a_condition_that_could_never_hold_is_refused():
    with pytest.raises(wp.WeightportError, match="when: ndim > 1"):
        rules({"from": "w", "when": {"ndim": ">1"}, "optional": True})


def test_minus_one_is_any_size():
    assert list(rules({"from": "w", "when": {"shape": [2, -1]}}).plan(named("w")).checkpoint) == ["w"]


def test_a_star_gets_a_hint():
    with pytest.raises(wp.WeightportError, match="is plain text"):
        rules({"drop": "head.*"}).plan(named("head.w"))


@pytest.mark.parametrize("op", ["transpose", {"rearrange": "a b -> b a"}])
def test_one_op_needs_no_list(op):
    assert shapes_of(rules({"from": "w", "ops": op}).plan(named("w")).checkpoint) == {"w": (3, 2)}
