"""Metadata that speaks of tensors by name must stay true when the names change."""

import numpy as np
import pytest
import torch

import weightport as wp
from weightport.frameworks.conventions.layers import recorded


def forms(path):
    with wp.open(path) as checkpoint:
        return {name: layer.form for name, layer in recorded(checkpoint).items() if name in checkpoint}


@pytest.fixture
def saved(tmp_path):
    """Square kernels, so that only the record tells the two kinds of layer apart."""
    decoder = torch.nn.ModuleDict({"a": torch.nn.ConvTranspose1d(4, 4, 3, bias=False)})
    model = torch.nn.ModuleDict({"a": torch.nn.Conv1d(4, 4, 3, bias=False), "decoder": decoder})
    wp.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_subtree_s_layer_is_not_taken_for_the_one_that_had_its_name(saved, tmp_path):
    into = {"a": {"kernel": np.zeros((3, 4, 4), np.float32)}}
    wp.convert(saved, tmp_path / "decoder.npz", subtree="decoder")
    assert forms(tmp_path / "decoder.npz") == {"a.weight": "conv_transpose"}
    for source, subtree in (
        (saved, "decoder"),
        (tmp_path / "decoder.npz", ""),
        (wp.open(saved).subtree("decoder"), ""),
    ):
        with pytest.raises(wp.LoadError, match="conv_transpose or conv_transpose_kernel"):
            wp.load(source, into, subtree=subtree)


def test_layers_follow_the_names_that_a_recipe_swaps(saved, tmp_path):
    rules = [{"from": "a.weight", "to": "decoder.a.weight"}, {"from": "decoder.a.weight", "to": "a.weight"}]
    recipe = {"convention": "keep", "rules": rules}
    wp.convert(saved, tmp_path / "swapped.npz", recipe=recipe)
    assert forms(tmp_path / "swapped.npz") == {"a.weight": "conv_transpose", "decoder.a.weight": "conv"}
    wp.convert(tmp_path / "swapped.npz", tmp_path / "back.npz", recipe=recipe, inverse=True)
    assert forms(tmp_path / "back.npz") == forms(saved)


@pytest.mark.parametrize("leaf", ["weight", "kernel"])
def test_layers_are_known_again_after_the_inverse(saved, tmp_path, leaf):
    recipe = {
        "rules": [{"from": "{path...}.weight", "to": f"{{path...}}.{leaf}", "ops": [{"rearrange": "o i w -> w i o"}]}]
    }
    wp.convert(saved, tmp_path / "ported.npz", recipe=recipe)
    wp.convert(tmp_path / "ported.npz", tmp_path / "back.npz", recipe=recipe, inverse=True)
    assert forms(tmp_path / "back.npz") == forms(saved)


def test_the_inverse_of_a_subtree_is_not_guided_by_the_names_outside_it(tmp_path):
    matrix = np.arange(4.0).reshape(2, 2)
    recipe = {
        "rules": [{"from": "{path...}.weight", "to": "{path...}.kernel", "ops": ["transpose"]}],
        "otherwise": "keep",
    }
    wp.convert({"encoder.a.weight": matrix, "a.kernel": matrix}, tmp_path / "ported.npz", recipe=recipe)
    report = wp.convert(tmp_path / "ported.npz", tmp_path / "back.npz", recipe=recipe, inverse=True, subtree="encoder")
    assert wp.diff(tmp_path / "back.npz", {"a.weight": matrix}).ok
    assert "with no record" in report.lossy[0]
    with pytest.raises(wp.RecipeError, match="already been through"):
        wp.convert(tmp_path / "ported.npz", tmp_path / "twice.npz", recipe=recipe, subtree="encoder")


def test_a_tied_head_does_not_take_the_layer_of_its_embedding():
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(5, 4), "head": torch.nn.Linear(4, 5, bias=False)})
    model.head.weight = model.embed.weight
    into = {"embed": {"embedding": np.zeros((5, 4), np.float32)}, "head": {"kernel": np.zeros((4, 5), np.float32)}}
    loaded, _ = wp.load(model, into)
    assert np.array_equal(loaded["head"]["kernel"], model.head.weight.detach().T)
