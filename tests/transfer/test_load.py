"""Strictness, ties, dtypes, recipes and messages."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn as mnn
import numpy as np
import pytest
import torch
from flax import nnx
from safetensors.torch import save_file
from torch import nn

import weightport as wp
from weightport.core.dtypes import DTYPES
from weightport.tensors.derived import External


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def arrays(model):
    return wp.open(model).arrays()


def assert_same(first, second):
    np.testing.assert_equal(arrays(first), arrays(second))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4, 2), nn.Linear(2, 4, bias=False)
        self.head.weight = self.embed.weight


class TiedMlx(mnn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = mnn.Embedding(4, 2), mnn.Linear(2, 4, bias=False)
        self.head.weight = self.embed.weight


class TiedNnx(nnx.Module):
    def __init__(self):
        variable = nnx.Param(jnp.zeros((4, 2)))
        self.embed, self.head = nnx.Dict(weight=variable), nnx.Dict(weight=variable)


def tied_on_meta():
    with torch.device("meta"):
        return Tied()


TIED = [Tied, tied_on_meta, TiedMlx, TiedNnx, lambda: nnx.eval_shape(TiedNnx)]


def test_a_file_fills_a_model_in_place(tmp_path):
    wp.save(mlp(), tmp_path / "m.safetensors")
    model = mlp(seed=1)
    weight, address = model[0].weight, model[0].weight.data_ptr()
    loaded, report = wp.load(tmp_path / "m.safetensors", into=model)
    assert loaded is model and model[0].weight is weight and weight.data_ptr() == address
    assert_same(model, mlp())
    assert report.loaded == list(model.state_dict()) and report.nbytes == wp.open(model).nbytes


def test_every_problem_is_listed_by_pattern_and_the_model_is_untouched():
    model = {"blocks": [{"norm": torch.zeros(2), "fc": torch.zeros(2, 3)} for _ in range(12)]}
    source = {"blocks": [{"nrom": np.ones(2), "fc": np.ones((3, 2))} for _ in range(12)]}
    with pytest.raises(wp.LoadError) as caught:
        wp.load(source, into=model)
    message = str(caught.value)
    assert "blocks.{0..11}.fc is [3, 2], but the model expects [2, 3] (a transpose would fit)" in message
    assert "Missing from the source (12):\n  blocks.{0..11}.norm" in message
    assert "Did you mean 'blocks.0.nrom' for 'blocks.0.norm'?" in message
    assert not any(array.any() for array in arrays(model).values())


def test_patterns_allow_only_what_they_match():
    source = {**arrays(mlp()), "pooler.weight": np.ones(1), "extra": np.ones(1)}
    del source["2.bias"]
    with pytest.raises(wp.LoadError, match=r"\(1\):\n  extra\n"):
        wp.load(source, into=mlp(), allow_missing="2.*", allow_unused=["pooler.*"])
    _, report = wp.load(source, into=mlp(), strict=False)
    assert (report.missing, report.unused) == (["2.bias"], ["pooler.weight", "extra"])


def test_the_suggested_patterns_work_and_keep_those_that_were_given():
    source = {**arrays(mlp()), **dict.fromkeys(["0.mask", "2.mask", "head[0].a", "head[0].b", "old"], np.ones(1))}
    del source["2.bias"]
    options = {"allow_missing": ["2.bias"], "allow_unused": ["old", "*.mask", "head[[]0].*"]}
    with pytest.raises(wp.LoadError) as caught:
        wp.load(source, into=mlp(), allow_unused="old")
    assert "give allow_missing={allow_missing}, allow_unused={allow_unused}.".format(**options) in str(caught.value)
    assert wp.load(source, into=mlp(), **options)[1].missing == ["2.bias"]


def test_the_options_suggested_for_a_new_head_work_across_frameworks():
    source, rngs = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 5)), nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 3, rngs=rngs))
    with pytest.raises(wp.LoadError, match="new head") as caught:
        wp.load(source, into=model)
    options = eval(f"dict({str(caught.value).partition('new head, give ')[2].removesuffix('.')})")
    assert wp.load(source, into=model, **options)[1].missing == ["layers.1.kernel", "layers.1.bias"]
    np.testing.assert_array_equal(model.layers[0].kernel[...], source[0].weight.detach().T)


def test_a_wrong_shape_is_an_error_even_when_lenient():
    with pytest.raises(wp.LoadError, match=r"bias is \[3\], but the model expects \[2\]"):
        wp.load({"bias": np.ones(3)}, into=nn.Linear(2, 2), strict=False)


def test_loading_nothing_is_an_error_that_points_at_the_prefix():
    source, model = {"model": nn.Linear(2, 3)}, nn.Linear(2, 3)
    with pytest.raises(wp.LoadError, match=r"(?s)No tensor .* prefix 'model\.'. Try subtree='model'"):
        wp.load(source, into=model, strict=False)
    assert_same(wp.load(source, into=model, subtree="model")[0], source["model"])


def test_stacked_wrappers_are_pointed_out_and_take_one_option():
    weights = {f"_orig_mod.module.0._orig_mod.{name}": value for name, value in nn.Linear(2, 3).state_dict().items()}
    model = nn.Sequential(nn.Linear(2, 3))
    with pytest.raises(wp.LoadError, match=r"strip=\['_orig_mod', 'module'\]"):
        wp.load(weights, into=model)
    wp.load(weights, into=model, strip=["_orig_mod", "module"])
    assert torch.equal(model[0].bias, weights["_orig_mod.module.0._orig_mod.bias"])


def test_strip_serves_a_wrapped_model_and_never_merges_names():
    model = nn.DataParallel(mlp(seed=1))
    with pytest.raises(wp.LoadError, match=r"The model's names have the extra segments \['module'\]"):
        wp.load(mlp(), into=model)
    assert_same(wp.load(mlp(), into=model, strip="module")[0].module, mlp())
    with pytest.raises(wp.LoadError, match=r"'a' and 'module\.a' differ only"):
        wp.load({"a": np.ones(1), "module.a": np.ones(1)}, into={"a": np.ones(1)}, strip="module")


def test_children_named_module_keep_their_names():
    def build():
        return nn.ModuleDict({"module": nn.Linear(2, 2), "submodule": nn.Linear(2, 2)})

    source = build()
    assert_same(wp.load(source, into=build())[0], source)


@pytest.mark.parametrize("build", TIED)
@pytest.mark.parametrize("names", [["embed.weight", "head.weight"], ["embed.weight"], ["head.weight"]])
def test_one_member_fills_a_tie(build, names):
    values = np.array([[np.nan, 1], [2, 3], [4, 5], [6, 7]], np.float32)
    model, report = wp.load({name: values.copy() for name in names}, into=build())
    assert model.head.weight is model.embed.weight
    np.testing.assert_equal(arrays(model), {"embed.weight": values, "head.weight": values})
    assert report.loaded == ["embed.weight", "head.weight"]


@pytest.mark.parametrize("build", TIED)
def test_members_of_a_tie_must_agree(build):
    with pytest.raises(wp.LoadError, match=r"'embed\.weight' and 'head\.weight' are one tied parameter"):
        wp.load({"embed.weight": np.zeros((4, 2)), "head.weight": np.ones((4, 2))}, into=build())


def test_two_jax_leaves_that_are_one_array_are_no_tie():
    zeros = jnp.zeros(2)
    tree, _ = wp.load({"a": np.ones(2), "b": np.full(2, 2.0)}, into={"a": zeros, "b": zeros})
    assert (tree["a"].tolist(), tree["b"].tolist(), zeros.tolist()) == ([1, 1], [2, 2], [0, 0])


def test_overlapping_views_save_and_load(tmp_path):
    base, other = torch.arange(8.0), torch.zeros(8)
    wp.save({"a": base[:5], "b": base[3:]}, tmp_path / "v.safetensors")
    wp.load(tmp_path / "v.safetensors", into={"a": other[:5], "b": other[3:]})
    assert torch.equal(other, base)


@pytest.mark.parametrize("build", [lambda: nn.Linear(2, 1).half(), lambda: half_mlx(mnn.Linear(2, 1))])
def test_an_overflow_is_found_before_the_first_write(build):
    model = build()
    before = arrays(model)
    with pytest.raises(wp.CastError, match=r"'bias' does not fit float16.* 70000"):
        wp.load({"weight": np.ones((1, 2), np.float32), "bias": np.float32([70000])}, into=model)
    np.testing.assert_equal(arrays(model), before)
    source = {"weight": np.float32([[-np.inf, 70000]]), "bias": np.float16([1])}
    _, report = wp.load(source, into=model, overflow="saturate")
    assert model.weight.tolist() == [[-np.inf, 65504]] and report.cast == ["weight"]


def half_mlx(model):
    model.set_dtype(mx.float16)
    return model


def test_damage_in_the_last_tensor_is_found_before_the_first_write(tmp_path):
    path = tmp_path / "m.safetensors"
    wp.save(mlp(), path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    model = mlp(seed=1)
    with pytest.raises(wp.ChecksumError):
        wp.load(path, into=model)
    assert_same(model, mlp(seed=1))


@pytest.mark.parametrize("build", [mlp, lambda: mnn.Sequential(mnn.Linear(3, 4), mnn.BatchNorm(4), mnn.Linear(4, 2))])
def test_damage_is_found_first_in_a_model_too_large_to_be_held_twice(tmp_path, monkeypatch, build):
    monkeypatch.setattr("weightport.frameworks.filling._ROUND_BYTES", 1)
    monkeypatch.setattr("weightport.frameworks.torch._BUFFERED_BYTES", 1)
    path, model = tmp_path / "m.safetensors", build()
    before = arrays(model)
    wp.save(mlp(seed=1), path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(wp.ChecksumError):
        wp.load(path, into=model)
    np.testing.assert_equal(arrays(model), before)


def test_a_fresh_mlx_model_reads_each_tensor_once(monkeypatch):
    monkeypatch.setattr("weightport.frameworks.filling._ROUND_BYTES", 1)
    monkeypatch.setattr(mx, "get_active_memory", lambda: 0)  # As it is when no other model is alive.
    reads = []

    def fetch(_):
        reads.append(1)
        return np.ones(2, np.float32)

    source = {name: External(fetch, (2,), DTYPES["float32"]) for name in ("weight", "bias")}
    model, _ = wp.load(source, into=half_mlx(mnn.LayerNorm(2)))
    assert len(reads) == 2 and model.bias.tolist() == [1, 1]


def test_dtype_source_keeps_the_files_types_and_the_parameter_objects():
    model = mlp(seed=1)
    weight = model[0].weight
    _, report = wp.load(mlp().bfloat16(), into=model, dtype="source")
    assert model[0].weight is weight and weight.dtype == torch.bfloat16 and weight.requires_grad and not report.cast
    wp.load(mlp(), into=model, dtype="float16")
    assert (weight.dtype, model[1].num_batches_tracked.dtype) == (torch.float16, torch.int64)


def test_jax_never_wraps_an_integer_silently():
    with pytest.raises(wp.CastError, match="'n' does not fit int32"):
        wp.load({"n": np.array([2**40 + 5])}, into={"n": jnp.zeros(1, int)}, dtype="source")
    with pytest.raises(wp.CastError, match="'n' is float64"):
        wp.load({"n": np.array([1.5])}, into={"n": jnp.zeros(1, int)})


def test_a_meta_model_comes_back_new():
    with torch.device("meta"):
        abstract = nn.LSTM(2, 3)
    abstract.bias_hh_l0.requires_grad_(False)
    source, x = nn.LSTM(2, 3), torch.randn(4, 2)
    model, _ = wp.load(source, into=abstract)
    assert abstract.weight_ih_l0.is_meta and not model.bias_hh_l0.requires_grad
    assert torch.equal(model(x)[0], source(x)[0])


def test_a_meta_buffer_that_no_file_has_is_an_error():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2))
        model[0].register_buffer("table", torch.ones(2), persistent=False)
    with pytest.raises(wp.LoadError, match=r"not persistent, such as '0\.table'"):
        wp.load(nn.Sequential(nn.Linear(2, 2)), into=model)


def test_a_recipe_reports_in_the_sources_names(tmp_path):
    save_file({"qk": torch.arange(4.0), "old": torch.ones(1), "stray": torch.ones(1)}, tmp_path / "m.safetensors")
    rules = [
        {"from": "qk", "to": "{q,k}", "ops": [{"split": 0}]},
        {"drop": "old"},
        {"to": "gate", "ops": [{"init": {"kind": "ones", "shape": [1], "dtype": "float32"}}]},
        {"leave": "mask"},
    ]
    like = {"q": jnp.zeros(2), "k": jnp.zeros(2), "gate": jnp.zeros(1), "mask": jnp.full(1, 7.0)}
    tree, report = wp.load(tmp_path / "m.safetensors", into=like, recipe={"rules": rules}, allow_unused="stray")
    assert jax.tree.map(np.ndarray.tolist, arrays(tree)) == {"q": [0, 1], "k": [2, 3], "gate": [1], "mask": [7]}
    assert (report.loaded, report.initialized, report.missing) == (["q", "k"], ["gate"], ["mask"])
    assert (report.dropped, report.unused) == (["old"], ["stray"])


def test_guessed_rules_need_accepting():
    recipe = wp.Recipe.from_data({"rules": [{"from": "a", "to": "b", "guessed": True}]})
    with pytest.raises(wp.RecipeError, match="guesses"):
        wp.load({"a": np.ones(1)}, into={"b": np.zeros(1)}, recipe=recipe)
    assert wp.load({"a": np.ones(1)}, into={"b": np.zeros(1)}, recipe=recipe.accept())[0]["b"] == 1


def test_a_model_can_be_its_own_source():
    model = nn.ParameterDict({"a": torch.randn(300, 300), "b": torch.randn(300, 300)})
    before = arrays(model)
    rules = [{"from": "a", "to": "b", "ops": ["transpose"]}, {"from": "b", "to": "a"}]
    wp.load(model, into=model, recipe={"rules": rules})
    np.testing.assert_equal(arrays(model), {"a": before["b"], "b": before["a"].T})


def test_a_callers_checkpoint_stays_open(tmp_path):
    wp.save(mlp(), tmp_path / "m.safetensors")
    with wp.open(tmp_path / "m.safetensors") as checkpoint:
        wp.load(checkpoint, into=mlp())
        assert checkpoint["0.bias"].numpy().shape == (4,)


def test_plain_values_are_restored_beside_the_arrays(tmp_path):
    wp.save({"w": np.ones(1), "step": 7, "note": {"name": "b"}}, tmp_path / "s.safetensors")
    tree, _ = wp.load(tmp_path / "s.safetensors", into={"w": np.zeros(1), "step": 0, "note": {"name": "a"}, "mine": 1})
    assert tree == {"w": np.ones(1), "step": 7, "note": {"name": "b"}, "mine": 1}


@pytest.mark.parametrize(
    ("into", "options", "message"),
    [
        ("model.pt", {}, "must be a model or a tree of arrays, not a str"),
        (nn.ReLU(), {}, "no arrays to fill"),
        (nn.LazyLinear(2), {}, "'weight' cannot be used: its lazy module"),
        (mlp(), {"convention": "pytorch"}, "no convention 'pytorch'. Choose from: torch"),
        (mlp(), {"layers": {"*": "deconv"}}, "no layer type"),
        (nn.Linear(3, 4, device="meta"), {"device": "gpu0", "subtree": "0"}, "cannot use the device 'gpu0'"),
        (nn.Linear, {}, "not the class Linear"),
        (mlp(), {"convention": ["torch"]}, "no convention"),
        (mlp(), {"layers": ["conv"]}, "layers.* a dict of layer types"),
        (mlp(), {"allow_missing": True}, "allow_missing must be an fnmatch pattern"),
        (mlp(), {"strip": [0]}, "strip must be a segment"),
        (mlp(), {"params": {"heads": 2}}, "need a recipe"),
    ],
)
def test_mistaken_arguments_are_explained(into, options, message):
    with pytest.raises(wp.WeightportError, match=message):
        wp.load(mlp(), into=into, **options)
