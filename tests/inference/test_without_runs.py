"""`wp.infer` and `weightport infer` with no run."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings

import weightport as wp
from benchmarks.inference import unmarked, wrong
from benchmarks.ports import DEVELOPMENT, HELD_OUT, build
from tests.inference import designs
from tests.inference.designs import Style, fresh, trained
from tests.inference.small_models import assert_same


def tensors(**shapes):
    rng = np.random.default_rng(0)
    return {name.replace("__", "."): rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def twins():
    """Two norms a block, which nothing tells apart."""
    source = tensors(**{f"h__{i}__{name}__weight": (4,) for i in range(3) for name in ("aa", "bb")})
    return source, {f"b{i}.{name}.scale": np.ones(4, np.float32) for i in range(3) for name in ("xx", "yy")}


def test_natural_names_are_mostly_right_and_no_mistake_goes_unmarked():
    mistakes = total = 0
    for name in DEVELOPMENT + HELD_OUT:
        for scrambled in (False, True):
            case = build(name, scrambled=scrambled)
            recipe = wp.infer(case.reference, case.fresh())
            found = wrong(case, recipe.plan(case.reference).checkpoint)
            assert unmarked(recipe, case.reference, found) == [], (name, scrambled)
            mistakes += 0 if scrambled else len(found)
            total += 0 if scrambled else len(case.weights())
    assert mistakes < 0.1 * total


@settings(max_examples=25)
@given(designs.architectures, designs.styles)
def test_no_mistake_goes_unmarked_in_random_designs(architecture, style):
    source, expected = trained(architecture, Style()), wp.open(trained(architecture, style))
    recipe = wp.infer(source, fresh(architecture, style))
    made = recipe.plan(source).checkpoint
    found = [name for name in made if not np.array_equal(made[name], expected[name])]
    assert unmarked(recipe, source, found) == []


def test_a_guess_comes_with_a_hint_that_settles_it(twins):
    recipe = wp.infer(*twins)
    assert len(recipe.guessed) == 2
    with pytest.raises(wp.RecipeError, match="guesses"):
        wp.load(twins[0], twins[1], recipe=recipe)
    hint = json.loads(next(line.strip(" #") for line in recipe.text.splitlines() if '{"from"' in line))
    assert hint == {"from": "h.{i}.bb.weight", "to": "b{i}.xx.scale"}
    settled = wp.infer(*twins, hints=[hint])
    assert not settled.guessed
    assert settled.plan(twins[0]).sources["b2.yy.scale"] == ("h.2.aa.weight",)


@pytest.mark.parametrize(
    ("hint", "message"),
    [
        ({"from": "h.0.aa.weight", "to": "b0.xx.scal"}, "Did you mean 'b0.xx.scale'"),
        ({"from": "h.0.{aa,bb}.weight", "to": "b0.xx.scale", "ops": ["concat"]}, r"the shape \[8\]"),
        ({"from": "h.0.cc.weight", "to": "b0.xx.scale"}, "matches nothing"),
    ],
)
def test_a_hint_that_does_not_fit_is_refused(twins, hint, message):
    with pytest.raises(wp.RecipeError, match=message):
        wp.infer(*twins, hints=hint)


def test_numbers_become_arithmetic():
    source = tensors(**{f"layers__{2 * i + j}__{name}": (4, 6 + j) for i in range(3) for j, name in enumerate("ab")})
    target = tensors(**{f"{name}s__{i}__w": (6 + j, 4) for i in range(3) for j, name in enumerate("ab")})
    assert [rule.source.text for rule in wp.infer(source, target).rules] == ["layers.{2*i}.a", "layers.{2*i+1}.b"]


def test_a_pattern_does_not_reach_names_that_are_not_numbers():
    source = tensors(l__0__w=(2, 3), l__1__w=(2, 3), l__last__w=(5, 3))
    target = tensors(m__0__w=(2, 3), m__1__w=(2, 3), out__w=(5, 3))
    assert wp.infer(source, target).plan(source).sources["out.w"] == ("l.last.w",)


def test_names_stay_text():
    source, target = {"a{b}|c\n- drop: x": np.ones((2, 3))}, {"{d,e}": np.ones((2, 3)), "f\nrules: []": np.ones(7)}
    recipe = wp.Recipe.from_text(wp.infer(source, target).text)
    assert list(recipe.plan(source).checkpoint) == ["{d,e}"]


def test_a_thousand_tensors_make_a_few_rules():
    leaves = {"q": (8, 8), "k": (8, 8), "v": (8, 8), "up": (12, 8), "down": (8, 12)}
    source = tensors(**{f"layers__{i}__{name}__weight": shape for i in range(200) for name, shape in leaves.items()})
    target = tensors(qkv__kernel=(200, 8, 24), up__kernel=(200, 8, 12), down__kernel=(200, 12, 8))
    recipe = wp.infer(source, target)
    assert len(recipe.rules) == 3
    assert np.array_equal(recipe.plan(source).checkpoint["qkv.kernel"][7, :, 8:16], source["layers.7.k.weight"].T)


def test_the_command(tmp_path, twins, command):
    source, target, recipe = (tmp_path / name for name in ("a.safetensors", "b.npz", "r.yaml"))
    wp.save(twins[0], source)
    wp.save(twins[1], target)
    done = command("infer", source, target, "-o", recipe)
    assert (done.exit_code, done.stdout) == (0, "") and "2 rules, 2 of them guessed" in done.stderr
    assert command("infer", source, target).stdout == recipe.read_text()

    refused = command("infer", source, target, "-o", recipe)
    assert refused.exit_code == 2 and "--force" in refused.stderr

    recipe.write_text(recipe.read_text().replace("guessed:", "# guessed:", 1))
    assert "0 of them guessed" in command("infer", source, target, "-o", recipe, "--hints", recipe, "--force").stderr
    assert command("convert", source, tmp_path / "c.safetensors", "--recipe", recipe).exit_code == 0


def test_a_flat_list_is_one_rule():
    source = tensors(**{f"net__{2 * i}__weight": (4, 6) for i in range(300)})
    target = tensors(**{f"dense_{i}__kernel": (6, 4) for i in range(300)})
    assert [rule.source.text for rule in wp.infer(source, target).rules] == ["net.{2*i}.weight"]


def test_a_crowd_of_unrelated_names_is_paired_in_order_and_guessed():
    names = ["".join(letters) for letters in itertools.product("bcdj", repeat=4)]
    source, target = ({f"{side}{name}.weight": np.ones((4, 6)) for name in names} for side in "xz")
    recipe = wp.infer(source, target)
    assert len(recipe.guessed) == len(names)
    assert all(made[1:] == taken[1:] for made, (taken,) in recipe.plan(source).sources.items())


def test_scalars_integers_and_empty_tensors():
    source = {"a": np.float32(2), "b": np.zeros((0, 3), np.float32), "c": np.arange(3), "d": np.ones(3, np.float32)}
    target = {"w": np.zeros(3, np.float32), "x": np.zeros(3, int), "y": np.ones((3, 0), np.float32), "z": np.float32(0)}
    source, target = ({name: np.asarray(value) for name, value in side.items()} for side in (source, target))
    assert wp.infer(source, target).plan(source).sources == {"w": ("d",), "x": ("c",), "y": ("b",), "z": ("a",)}


@pytest.mark.parametrize(
    ("stored", "fresh_gain", "added", "is_guess"),
    [
        ((-0.5, 0.5), "builtin", 1, True),
        ((-0.5, 0.5), 1, 0, True),
        ((-0.5, 0.5), 0, 0, True),
        ((0.5, 9.0), "builtin", 0, True),
        ((0.1, 1.2), 0, -1, True),
        ((0.1, 1.2), "builtin", 0, False),
        ((0.1, 1.2), 1, 0, False),
    ],
)
def test_gains_that_may_be_stored_less_one_are_guesses(stored, fresh_gain, added, is_guess):
    source = {"norm.weight": np.linspace(*stored, 16, dtype=np.float32)}
    target = torch.nn.RMSNorm(16) if fresh_gain == "builtin" else {"weight": np.full(16, fresh_gain, np.float32)}
    recipe = wp.infer(source, target)
    assert bool(recipe.guessed) == is_guess
    assert np.array_equal(recipe.plan(source).checkpoint["weight"], source["norm.weight"] + added)


def norms(block, *names):
    return {f"{block}.{i}.{name}.weight": np.ones(4, np.float32) for i in range(3) for name in names}


def test_names_that_differ_only_in_a_number_decide_if_both_sides_have_them_all():
    source = norms("transformer.h", "ln_1", "ln_2")
    assert not wp.infer(source, norms("model.h", "ln_1", "ln_2")).guessed
    assert wp.infer(source, norms("model.h", "ln_0", "ln_1")).guessed


def test_a_hint_names_one_of_the_layers_that_its_rule_folds():
    source, target = norms("h", "ln_1", "ln_2"), norms("b", "norm1", "norm2")
    hint = json.loads(
        next(line.strip(" #") for line in wp.infer(source, target).text.splitlines() if '{"from"' in line)
    )
    assert wp.infer(source, target, hints=hint).plan(source).sources["b.2.norm1.weight"] == ("h.2.ln_2.weight",)


@pytest.mark.parametrize("axis", [1, 2])
def test_stacks_of_experts_are_fused_and_split_expert_by_expert(axis):
    apart = tensors(gate__weight=(3, 5, 7), up__weight=(3, 5, 7))
    fused = {"both.weight": np.concatenate(list(apart.values()), axis)}
    for source, target in ((apart, fused), (fused, apart)):
        assert_same(wp.infer(source, target).plan(source).checkpoint.arrays(), target)
