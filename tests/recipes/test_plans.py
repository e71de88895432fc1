import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weightport as wp
from tests.recipes.helpers import counting, headers, named, recipe, rules, shapes_of
from weightport.recipes import as_recipe

FUSING = recipe("""
    rules:
      - from: l.{i}.{q,k,v}
        to: l.{i}.qkv
        ops: [concat: 0, transpose]
      - from: norm.weight | norm.gamma
        to: norm.scale
      - {drop: "l.{i}.mask", optional: true}
      - {from: old.scale, to: norm.scale, optional: true}
""")
NAMES = [f"l.{i}.{part}" for i in range(3) for part in ("q", "k", "v", "mask")] + ["norm.gamma"]


def test_a_plan_reads_nothing_and_accounts_for_every_tensor():
    plan = FUSING.plan(named(*NAMES))
    assert shapes_of(plan.checkpoint) == {"l.0.qkv": (3, 6), "l.1.qkv": (3, 6), "l.2.qkv": (3, 6), "norm.scale": (2, 3)}
    assert plan.sources["l.1.qkv"] == ("l.1.q", "l.1.k", "l.1.v")
    assert str(plan).splitlines() == [
        "l.{0..2}.qkv  float32 [3, 6]",
        "    <- l.{0..2}.q, l.{0..2}.k, l.{0..2}.v  |  concat  |  transpose",
        "norm.scale  float32 [2, 3]",
        "    <- norm.gamma",
        "dropped: l.{0..2}.mask",
        "4 loaded, 3 dropped; 240 B",
    ]


@pytest.mark.parametrize(
    ("added", "removed", "message"),
    [
        (["norm.gama"], "norm.gamma", "line 5: 'norm.weight | norm.gamma' matches nothing in the checkpoint. The near"),
        ([], "l.1.k", "line 2: 'l.1.q' belongs to a group with 'l.1.k', which is missing"),
        (["norm.weight"], None, "line 5: both 'norm.weight' and 'norm.gamma' are present"),
        (["old.scale"], None, "line 8: both 'norm.gamma' (test.yaml, line 5) and 'old.scale' would be named"),
        (["x.0", "x.1"], None, "no rule takes 2 of the tensors in the checkpoint:\n  x.{0,1}  (2)"),
    ],
)
def test_errors_cite_the_line(added, removed, message):
    with pytest.raises(wp.RecipeError, match=re.escape(message)):
        FUSING.plan(named(*(name for name in NAMES + added if name != removed)))


def test_the_first_rule_whose_conditions_hold_takes_a_tensor():
    layouts = recipe("""
        rules:
          - {from: "{i}.w", when: {ndim: 4, dtype: [f32, bf16]}, to: "{i}.conv"}
          - {from: "{i}.w", when: {shape: [null, 3]}, to: "{i}.narrow"}
          - {from: "{i}.w", when: i >= 3 and has('0.*'), to: "{i}.late"}
        otherwise: keep
    """)
    source = headers({"0.w": (1, 2, 3, 4), "1.w": (5, 3), "2.w": (5, 4), "3.w": (5, 4)})
    assert list(layouts.plan(source).checkpoint) == ["0.conv", "1.narrow", "2.w", "3.late"]


def test_an_expectation_is_an_error_where_a_condition_would_pass_over():
    with pytest.raises(wp.RecipeError, match=r"'w' is float32 \[2, 3\], but the rule expects ndim == 4"):
        rules({"from": "w", "expect": {"ndim": 4}, "optional": True}, otherwise="keep").plan(named("w"))


@pytest.mark.parametrize("missing", [["l.1.a"], ["l.2.b.y"], ["l.0.a", "l.0.b.x", "l.0.b.y"]])
def test_uniform_layers_have_no_gaps(missing):
    written = [{"from": "l.{i}.a", "to": "{i}.a"}, {"from": "l.{i}.b.{n}", "to": "{i}.{n}", "optional": True}]
    names = [f"l.{i}.{part}" for i in range(3) for part in ("a", "b.x", "b.y")]
    assert len(rules(*written, uniform="i").plan(named(*names[::3])).checkpoint) == 3
    with pytest.raises(wp.RecipeError, match=f"'{missing[0]}' is missing"):
        rules(*written, uniform="i").plan(named(*(name for name in names if name not in missing)))


def test_a_rule_in_the_shadow_of_an_earlier_one_is_told_so():
    with pytest.raises(wp.RecipeError, match=r"rule 2: 'a\.w' matches nothing that earlier rules have left"):
        rules({"from": "{x}.w"}, {"from": "a.w", "to": "b"}).plan(named("a.w"))


def test_reading_does_not_consume():
    derived = rules({"from": "w", "to": "kept"}, {"read": "w", "to": "w_t", "ops": ["transpose"]})
    assert shapes_of(derived.plan(named("w")).checkpoint) == {"kept": (2, 3), "w_t": (3, 2)}
    with pytest.raises(wp.RecipeError, match="no rule takes 1"):
        rules({"read": "w", "to": "w_t"}).plan(named("w"))


def test_allowed_tensors_are_reported_unused_under_their_own_names():
    plan = rules({"from": "a"}, strip="model").plan(named("model.a", "model.b", "c"), allow_unused=["model.*", "c"])
    assert (plan.report.loaded, plan.report.unused) == (["a"], ["model.b", "c"])


def test_a_chain_reports_in_the_names_of_its_two_ends():
    first = {"rules": [{"from": "{x}", "to": "m.{x}"}], "params": {"unneeded": None}}
    second = {"rules": [{"from": "m.a", "to": "z", "ops": [{"cast": "float16"}]}, {"drop": "m.b"}]}
    plan = as_recipe([first, second]).plan(named("a", "b", "c"), allow_unused="c")
    assert plan.report == wp.Report(loaded=["z"], cast=["z"], dropped=["b"], unused=["c"], nbytes=12)
    assert plan.sources == {"z": ("a",)}


def test_a_dropped_copy_must_be_a_copy():
    tied = rules({"from": "embed", "ops": ["transpose"]}, {"drop": "head", "same_as": "embed"})
    table = counting(2, 3)
    assert_array_equal(tied.plan({"embed": table, "head": table.copy()}).checkpoint["embed"], table.T)
    with pytest.raises(wp.RecipeError, match="'head' should be a copy of 'embed', but their values differ"):
        tied.plan({"embed": table, "head": table + 1}).checkpoint.arrays()
    with pytest.raises(wp.RecipeError, match="shapes or dtypes differ"):
        tied.plan({"embed": table, "head": table.T})


def test_an_untied_head_is_refused_before_the_model_changes():
    model = {"a": np.zeros(3, np.float32), "embed": np.zeros(3, np.float32)}
    source = {"a": counting(3), "embed": counting(3), "head": -counting(3)}
    with pytest.raises(wp.RecipeError, match="values differ"):
        wp.load(source, into=model, recipe=rules({"drop": "head", "same_as": "embed"}, otherwise="keep"))
    assert not model["a"].any()


def test_values_that_are_no_tensors_follow_plain_renames():
    tree = {"target": {"w": counting(2), "empty": {}, "stack": [counting(1), counting(2)]}, "epoch": 3}
    renaming = {"from": "target.{rest...}", "to": "{rest...}"}
    assert rules(renaming).plan(tree).checkpoint.extras == {"empty": {}}
    kept = rules({"from": "target.w", "to": "target.kernel"}, otherwise="keep").plan(tree).checkpoint.tree()
    assert (kept["epoch"], kept["target"]["empty"], type(kept["target"]["stack"])) == (3, {}, list)


def test_leave_names_what_the_model_keeps():
    leaving = rules({"from": "w"}, {"leave": "h.{i}.mask"})
    model = {"w": np.zeros(2, np.float32), "h": [{"mask": np.ones(3)}]}
    loaded, report = wp.load({"w": counting(2)}, into=model, recipe=leaving)
    assert (report.loaded, loaded["h"][0]["mask"].tolist()) == (["w"], [1, 1, 1])
    assert list(leaving.inverse().plan(model).checkpoint) == ["w"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {}),
        ({"convention": "keep"}, {"weightport.convention": "torch", "format": "pt"}),
        ({"convention": "mlx", "metadata": {"format": "mlx"}}, {"weightport.convention": "mlx", "format": "mlx"}),
    ],
)
def test_a_stale_convention_does_not_carry_over(keys, expected):
    metadata = {"weightport.convention": "torch", "format": "pt", "license": "MIT"}
    changing = rules({"from": "w"}, **keys)
    result = changing.plan(headers({"w": (2,)}, metadata=metadata)).checkpoint
    assert {**result.metadata, "weightport.recipe": ""} == {**expected, "license": "MIT", "weightport.recipe": ""}
    assert changing.inverse().plan(result).checkpoint.metadata == metadata


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({}, "needs `from` or `drop`"),
        ({"to": "a"}, "unless its op is `init`"),
        ({"from": "a", "drop": "b"}, "only one of"),
        ({"drop": "a", "to": "b"}, "has no `to`"),
        ({"from": "a", "same_as": "b"}, "belongs in a `drop` rule"),
        ({"from": "a", "when": {"ndims": 4}}, "Did you mean 'ndim'?"),
        ({"from": "a.{i}", "to": "b", "ops": [{"stack": {"over": "j"}}]}, "must be on one side"),
        ({"to": "a", "ops": [{"init": "empty"}, "transpose"]}, "takes no other ops"),
    ],
)
def test_malformed_rules_are_refused_without_a_source(rule, message):
    with pytest.raises(wp.RecipeError, match="recipe, rule 2: .*" + re.escape(message)):
        rules({"from": "fine"}, rule)


def test_names_cannot_grow_without_bound():
    doubling = [{"rules": [{"from": "{x}", "to": f"{{x}}{{x}}{step}"}]} for step in range(40)]
    with pytest.raises(wp.RecipeError, match="longer than 4,096 characters"):
        as_recipe(doubling).plan(named("a"))


def test_uniform_layers_have_one_shape():
    with pytest.raises(wp.WeightportError, match=r"'1.w' is \[3\] but '0.w' is \[2\]"):
        rules({"from": "{i}.w", "to": "w{i}"}, uniform="i").plan({"0.w": np.ones(2), "1.w": np.ones(3)})


@pytest.mark.parametrize(("listed", "fault"), [("a,x,b", "'x' but the source has no tensor"), ("a,a,b", "'a' twice")])
def test_a_list_member_without_tensors_would_shift_the_rest(listed, fault):
    numbering = rules({"from": "{kinds[k]}.w", "to": "{k}.w"}, params={"kinds": {"type": "list"}})
    with pytest.raises(wp.WeightportError, match=fault):
        numbering.plan(named("a.w", "b.w"), {"kinds": listed})


def test_the_wrong_recipe_gets_one_complaint():
    with pytest.raises(wp.RecipeError, match=r"^whisper-mlx: no rule matches anything .*\n  h\.\{0,1\}\.w  \(2\)$"):
        wp.Recipe.open("whisper-mlx").plan(named("h.0.w", "h.1.w"))
