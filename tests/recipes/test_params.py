import json
import re
from argparse import Namespace
from dataclasses import make_dataclass

import numpy as np
import pytest

import weightport as wp
from tests.recipes.helpers import counting, named, rules

HEADS = rules({"from": "w", "to": "w{heads}"}, params={"heads": {"config": ["n_head", "text.heads"], "default": 1}})


def value_of(spec, given):
    return rules({"from": "w"}, params={"p": spec}).plan(named("w"), {"p": given}).params["p"]


def test_sources_of_a_value_in_order_of_rank(tmp_path):
    def heads(tree, **options):
        wp.save({"w": counting(2), **tree}, tmp_path / "model.safetensors")
        return HEADS.plan(tmp_path / "model.safetensors", **options).params["heads"]

    (tmp_path / "other.json").write_text(json.dumps({"n_head": 4}))
    assert heads({}) == 1
    (tmp_path / "config.json").write_text(json.dumps({"text": {"heads": 2}}))
    assert heads({}) == 2
    assert heads({}, config={}) == 1
    assert heads({"n_head": 3}) == 3
    assert heads({"n_head": 3}, config=tmp_path / "other.json") == 4
    assert heads({"n_head": 3}, config={"n_head": 4}, params={"heads": "5"}) == 5


@pytest.mark.parametrize(
    ("spec", "given", "value"),
    [
        (None, "12", 12),
        (None, "1e-5", 1e-5),
        (None, "rope", "rope"),
        (None, "[1, 2]", [1, 2]),
        (None, np.int64(3), 3),
        (False, "True", True),
        (True, "0", False),
        ("a", "007", "007"),
        ({"type": "int"}, True, 1),
        ({"type": "int", "default": None}, "none", None),
        ({"type": "list"}, "text, audio", ["text", "audio"]),
        ({"type": "list"}, '["text","audio"]', ["text", "audio"]),
        ({"type": "list"}, {"text": (2, 3), "image": None, "audio": (1, 1)}, ["text", "audio"]),
    ],
)
def test_values_take_the_type_of_the_param(spec, given, value):
    assert repr(value_of(spec, given)) == repr(value)


@pytest.mark.parametrize(
    ("spec", "given", "message"),
    [
        ({"type": "int"}, "twelve", "must be of type int, not 'twelve'"),
        ({"type": "int"}, 1.5, "must be of type int"),
        (False, "maybe", "must be of type bool"),
        ({"choices": [0, 1]}, "2", "must be one of [0, 1]"),
        (None, {"a": 1}, "must be a number, text or a list"),
    ],
)
def test_wrong_values_are_refused(spec, given, message):
    with pytest.raises(wp.RecipeError, match=re.escape(message)):
        value_of(spec, given)


def test_a_mistyped_param_is_refused():
    with pytest.raises(wp.RecipeError, match=r"no param 'head'\. Did you mean 'heads'"):
        HEADS.plan(named("w"), {"head": 2})


def test_formulas_use_other_params_and_the_source():
    params = {"heads": 2, "d": {"formula": "shape_of('w')[1] * heads"}, "a": {"formula": "b"}, "b": {"formula": "a"}}
    assert list(rules({"from": "w", "to": "w{d}"}, params=params).plan(named("w")).checkpoint) == ["w6"]
    with pytest.raises(wp.RecipeError, match="depends on itself"):
        rules({"from": "w", "to": "w{a}"}, params=params).plan(named("w"))


def test_a_rule_that_a_param_switches_off_need_not_match():
    switched = rules({"from": "w"}, {"from": "head", "when": "with_head"}, params={"with_head": False})
    assert list(switched.plan(named("w")).checkpoint) == ["w"]
    with pytest.raises(wp.RecipeError, match="'head' matches nothing"):
        switched.plan(named("w"), {"with_head": "true"})


def test_a_value_that_must_agree_with_the_config(tmp_path):
    strict = rules({"from": "w", "to": "w{heads}"}, params={"heads": {"config": "n_head", "must_agree": True}})
    wp.save({"w": counting(2)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({"n_head": 4}))
    assert list(strict.plan(tmp_path, {"heads": "4"}).checkpoint) == ["w4"]
    assert list(strict.plan(tmp_path, {"heads": 2}, config={}).checkpoint) == ["w2"]
    with pytest.raises(wp.WeightportError, match="heads=2 contradicts the source's config, which says 4"):
        strict.plan(tmp_path, {"heads": 2})


def test_a_config_may_be_an_object():
    for config in (Namespace(n_head=4), make_dataclass("Config", ["text"])(Namespace(heads=4))):
        assert HEADS.plan(named("w"), config=config).params == {"heads": 4}


@pytest.mark.parametrize("arguments", [{"params": ["heads"]}, {"config": 3}, {"allow_unused": [1]}])
def test_arguments_of_the_wrong_type_are_explained(arguments):
    with pytest.raises(wp.RecipeError, match=f"^{min(arguments)} must be"):
        HEADS.plan(named("w"), **arguments)
