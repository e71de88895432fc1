import json
import re

import ml_dtypes
import numpy as np
import pytest

import weightport as wp
from tests.recipes.helpers import assert_same_bits, counting, headers, named, rules, shapes_of, without_record

RECORD = "weightport.recipe"


@pytest.mark.parametrize("suffix", [".npz", ".safetensors", ".pt", ".bpk"])
def test_the_record_travels_in_the_file(tmp_path, suffix):
    source = {"model.0.q": counting(4, 3), "model.0.k": counting(2, 3), "model.1.q": counting(6, 3)}
    source |= {"model.1.k": counting(1, 3), "norm.gamma": counting(3), "head": counting(5), "embed": counting(5)}
    rules(
        {"from": "{i}.{q,k}", "to": "{i}.qk", "ops": [{"concat": 0}, {"rearrange": "a b -> (b a)"}]},
        {"from": "{owner}.{weight|gamma}", "to": "scale"},
        {"drop": "head", "same_as": "embed"},
        strip=["model."],
        otherwise="keep",
    ).save(path := tmp_path / "private" / "fuse.yaml")
    wp.convert(source, tmp_path / f"out{suffix}", recipe=path)
    with wp.open(tmp_path / f"out{suffix}") as converted:
        assert [step["recipe"] for step in json.loads(converted.metadata[RECORD])["steps"]] == ["fuse"]
        assert "private" not in converted.metadata[RECORD]
    assert not wp.convert(tmp_path / f"out{suffix}", tmp_path / "back.npz", recipe=path, inverse=True).lossy
    assert_same_bits(tmp_path / "back.npz", source)


def test_layers_of_a_stack_keep_their_own_spellings_and_seams():
    source = {"0.a": counting(1), "0.b": counting(3), "1.a": counting(2), "1.beta": counting(2)}
    stacking = rules({"from": "{i}.{a,b|beta}", "to": "ab", "ops": [{"concat": 0}, {"stack": {"over": "i"}}]})
    assert_same_bits(stacking.inverse().plan(stacking.plan(source).checkpoint).checkpoint, source)


def test_the_record_of_many_experts_is_small():
    source = named(*(f"module.l.{i}.e.{e}.w{k}" for i in range(30) for e in range(64) for k in (1, 2, 3)))
    renaming = rules(
        *({"from": f"l.{{i}}.e.{{e}}.w{k}", "to": f"{{i}}.{{e}}.fc{k}"} for k in (1, 2, 3)), strip="module"
    )
    converted = renaming.plan(source).checkpoint
    assert len(converted.metadata[RECORD]) < 500
    assert list(renaming.inverse().plan(converted).checkpoint) == list(source)


def test_details_that_do_not_fit_are_left_out_and_the_inverse_says_so():
    random = np.random.default_rng(0)
    source = named(*("m." + "".join(random.choice(list("abcdefghijklmnop"), 30)) for _ in range(3000)))
    stripping = rules(strip="m", otherwise="keep")
    converted = stripping.plan(source).checkpoint
    assert len(converted.metadata[RECORD]) < 32_000
    assert "no record of `strip`" in stripping.inverse().plan(converted).lossy[0]


def test_without_a_record_conditions_are_tested_on_the_result():
    layouts = rules(
        {"from": "{x}.weight", "when": {"ndim": 4}, "to": "{x}.kernel", "ops": [{"rearrange": "o i h w -> h w i o"}]},
        {"from": "{x}.weight", "when": {"ndim": 2}, "to": "{x}.kernel", "ops": ["transpose"]},
    )
    source = headers({"conv.weight": (2, 3, 4, 5), "fc.weight": (6, 7)})
    back = layouts.inverse().plan(without_record(layouts.plan(source).checkpoint))
    assert (shapes_of(back.checkpoint), back.lossy) == (shapes_of(source), [])


def test_without_a_record_rival_layouts_are_refused():
    rivals = rules({"from": "{x}.w", "to": "{x}.k", "ops": ["transpose"]}, {"from": "{x}.v", "to": "{x}.k"})
    converted = rivals.plan(named("a.w", "b.v")).checkpoint
    assert list(rivals.inverse().plan(converted).checkpoint) == ["a.w", "b.v"]
    with pytest.raises(wp.RecipeError, match="could both have written"):
        rivals.inverse().plan(without_record(converted))


def test_without_a_record_the_inverse_names_the_param_that_it_needs():
    merging = rules({"from": "w", "ops": [{"rearrange": "heads d -> (d heads)"}]}, params={"heads": None})
    converted = merging.plan(named("w")).checkpoint
    assert merging.inverse().plan(converted).checkpoint["w"].shape == (2, 3)
    with pytest.raises(wp.RecipeError, match="--set heads=VALUE"):
        merging.inverse().plan(without_record(converted))
    assert merging.inverse().plan(without_record(converted), {"heads": 2}).checkpoint["w"].shape == (2, 3)


def test_a_param_may_not_contradict_the_record():
    rope = rules({"from": "w", "ops": [{"rearrange": "(heads 2 d) -> (heads d 2)"}]}, params={"heads": None})
    with pytest.raises(wp.RecipeError, match="made with heads=2"):
        rope.inverse().plan(rope.plan({"w": counting(16)}, {"heads": 2}).checkpoint, {"heads": 4})


@pytest.mark.parametrize("op", [{"sum": 0}, {"mean": 0}, {"slice": {"stop": 1}}])
def test_a_rule_that_loses_information_has_no_inverse(op):
    with pytest.raises(wp.RecipeError, match=r"rule 2: .* loses information"):
        rules({"from": "a"}, {"from": "w", "ops": [op]}).inverse()
    optional = rules({"from": "a"}, {"from": "w", "ops": [op], "optional": True}).inverse()
    assert list(optional.plan(named("a")).checkpoint) == ["a"]
    with pytest.raises(wp.RecipeError, match=r"rule 2: .* loses information"):
        optional.plan(named("a", "w"))


@pytest.mark.parametrize(
    ("op", "loss"),
    [
        ({"cast": "float32"}, None),
        ({"scale": -0.25}, None),
        ({"cast": "float16"}, "precision"),
        ({"scale": 3}, "last bits"),
        ({"shift": 1}, "low bits"),
    ],
)
def test_arithmetic_is_undone_exactly_or_says_what_it_lost(op, loss):
    source = {"w": (counting(5) / 4).astype(ml_dtypes.bfloat16)}
    changing = rules({"from": "w", "ops": [op]})
    back = changing.inverse().plan(changing.plan(source).checkpoint)
    assert_same_bits(back.checkpoint, source)
    assert [loss in sentence for sentence in back.lossy] == ([True] if loss else [])


def test_only_rules_that_dropped_something_are_named():
    dropping = rules({"from": "a"}, {"drop": "b"}, {"drop": "c", "optional": True})
    assert dropping.inverse().plan(dropping.plan(named("a", "b")).checkpoint).lossy == [
        "recipe, rule 2: whatever was dropped as 'b' does not come back."
    ]


@pytest.mark.parametrize(
    ("rule", "trained"),
    [
        ({"from": "w", "to": ["a", "b"]}, {"a": counting(2), "b": -counting(2)}),
        ({"from": "w", "ops": [{"repeat": "n -> (n 2)"}]}, {"w": counting(4)}),
    ],
)
def test_copies_that_have_drifted_apart_are_not_merged(rule, trained):
    with pytest.raises(wp.RecipeError, match="values differ"):
        rules(rule).inverse().plan(trained).checkpoint.arrays()


def test_each_direction_undoes_the_other_and_refuses_itself():
    turning = rules({"from": "w", "ops": ["transpose"]})
    for one, other in [(turning, turning.inverse()), (turning.inverse(), turning.inverse().inverse())]:
        once = one.plan(named("w")).checkpoint
        with pytest.raises(wp.RecipeError, match="already been through"):
            one.plan(once)
        assert one.plan(other.plan(once).checkpoint).checkpoint["w"].shape == (3, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"version":1', '"version":2'), "newer weightport"),
        (lambda text: text[:-5], "damaged"),
        (lambda text: text.replace('"undo":"', '"undo":"AAAA'), "damaged"),
    ],
)
def test_a_record_that_cannot_be_read_is_refused(change, message):
    keeping = rules({"from": "w"})
    metadata = {RECORD: change(keeping.plan(named("w")).checkpoint.metadata[RECORD])}
    with pytest.raises(wp.FormatError, match=message):
        keeping.inverse().plan(headers({"w": (2, 3)}, metadata=metadata))


def test_an_edited_recipe_undoes_the_old_one_that_it_names():
    made = rules({"from": "w", "to": "k"}, strip="model.").plan(named("model.w")).checkpoint
    edited = {"from": "w", "to": "k", "expect": {"ndim": 2}}
    plan = rules(edited, strip="model.").inverse().plan(made)
    assert list(plan.checkpoint) == ["w"]
    digest = re.search("add `formerly: (.*)`", plan.lossy[-1])[1]
    plan = rules(edited, strip="model.", formerly=digest).inverse().plan(made)
    assert (list(plan.checkpoint), plan.lossy) == (["model.w"], [])


@pytest.mark.parametrize(
    ("source", "target"),
    [("{a}.{b...}", "new.{a}.{b}"), ("{a}.{b}.w", "{a}_{b}"), ("{a...}.x.{b...}", "{a...}.{b...}")],
)
def test_new_names_that_are_hard_to_read_are_undone(source, target):
    names = ["self_attn.q_proj.w", "mlp.up_proj.w", "h.1.x.fc.w", "h.x.2.fc.w"]
    renaming = rules({"from": source, "to": target}, otherwise="keep")
    assert list(renaming.inverse().plan(renaming.plan(named(*names)).checkpoint).checkpoint) == names
