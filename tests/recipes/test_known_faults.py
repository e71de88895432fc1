"""Faults that other loaders have had."""

import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import weightport as wp
from tests.recipes.helpers import assert_same_bits, counting, named, recipe, rules


def test_a_rename_hits_only_what_it_names():
    norm = rules({"from": "norm.{gamma,beta}", "to": "norm.{weight,bias}"}, otherwise="keep")
    source = ["norm.gamma", "norm.beta", "scale.gamma", "beta_proj.weight"]
    assert list(norm.plan(named(*source)).checkpoint) == ["norm.weight", "norm.bias", "scale.gamma", "beta_proj.weight"]
    with pytest.raises(wp.RecipeError, match=r"both 'norm\.weight' .* and 'norm\.gamma'"):
        norm.plan(named(*source, "norm.weight"))


def test_wrappers_go_wherever_they_are_and_by_whole_segments():
    unwrap = rules(replace={"_orig_mod": ""}, strip=["module.", "_orig_mod."], otherwise="keep")
    source = {"_orig_mod.module.0._orig_mod.weight": counting(2, 3)}
    model, _ = wp.load(source, into=nn.Sequential(nn.Linear(3, 2, bias=False)), recipe=unwrap)
    assert model[0].weight.tolist() == counting(2, 3).tolist()
    names = ["a.module.w", "submodule.w", "my_orig_mod.w", "module"]
    assert list(unwrap.plan(named(*names)).checkpoint) == names
    with pytest.raises(wp.RecipeError, match=r"both 'module\.w' and 'w' into 'w'"):
        unwrap.plan(named("module.w", "w"))


TO_MLX = recipe("""
    convention: mlx
    rules:
      - from: conv{1,2}d.weight
        ops: [rearrange: out in ... -> out ... in]
      - {from: norm.weight, ops: [shift: 1]}
    otherwise: keep
""")


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_weights_are_not_converted_twice(tmp_path, suffix):
    source = nn.ModuleDict({"conv2d": nn.Conv2d(3, 8, 3), "conv1d": nn.Conv1d(4, 8, 1), "norm": nn.RMSNorm(5)})
    wp.convert(source, once := tmp_path / f"once{suffix}", recipe=TO_MLX)
    model = mlx.nn.Module()
    model.conv2d, model.conv1d, model.norm = mlx.nn.Conv2d(3, 8, 3), mlx.nn.Conv1d(4, 8, 1), mlx.nn.RMSNorm(5)
    model.load_weights(str(once))
    for name, x in [("conv2d", torch.randn(1, 3, 5, 6)), ("conv1d", torch.randn(1, 4, 7))]:
        found = model[name](mx.array(x.movedim(1, -1).numpy()))
        assert_allclose(found, source[name](x).detach().movedim(1, -1), atol=1e-5)
    assert model.norm.weight.tolist() == [2] * 5

    wp.convert(once, copied := tmp_path / "copied.safetensors", dtype="float16")
    wp.save(model, saved := tmp_path / f"saved{suffix}")
    for converted in (once, copied, saved, model):
        with pytest.raises(wp.RecipeError, match="already"):
            wp.convert(converted, tmp_path / "twice.npz", recipe=TO_MLX)
    assert not (tmp_path / "twice.npz").exists()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("normed", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_weight_norm_folds_from_either_spelling(normed, dim):
    source, x = normed(nn.Conv1d(4, 4, 3), dim=dim), torch.randn(1, 4, 6)
    next(p for name, p in source.named_parameters() if name.endswith(("_g", "original0"))).data *= 2
    pair = "weight_{g,v} | parametrizations.weight.original{0,1}"
    folding = rules({"from": pair, "to": "weight", "ops": ["weight_norm"]}, otherwise="keep")
    plain, _ = wp.load(source.state_dict(), into=nn.Conv1d(4, 4, 3), recipe=folding)
    torch.testing.assert_close(plain(x), source(x))

    respelling = rules({"from": pair, "to": "parametrizations.weight.original{0,1}"}, otherwise="keep")
    other = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3), dim=dim)
    torch.testing.assert_close(wp.load(source.state_dict(), into=other, recipe=respelling)[0](x), source(x))


def test_keys_are_permuted_by_their_own_head_count():
    rope = rules({"from": "k", "ops": [{"rearrange": "(kv 2 d) in -> (kv d 2) in"}]}, params={"kv": None})
    source = {"k": np.arange(16).repeat(3).reshape(16, 3)}
    converted = rope.plan(source, {"kv": 2}).checkpoint
    assert converted["k"].numpy()[:, 0].tolist() == [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    assert_same_bits(rope.inverse().plan(converted).checkpoint, source)
    with pytest.raises(wp.RecipeError, match=r"size 16, which is not a multiple of kv \* 2 = 6"):
        rope.plan(source, {"kv": 3})
