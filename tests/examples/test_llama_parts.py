"""Meta's model-parallel Llama checkpoints, cut up as fairscale's layers hold them."""

import json

import pytest
import torch

import weightport as wp
from benchmarks.weights import decoder_shapes
from tests.recipes.helpers import assert_same_bits, counting

CONFIG = {"n_heads": 8, "n_kv_heads": 4}
SHAPES = {
    name: (16, 32) if name.endswith(("k_proj.weight", "v_proj.weight")) else shape
    for name, shape in (decoder_shapes(2, 32, 24, 40) | {"lm_head.weight": (40, 32)}).items()
}
WEIGHTS = {name: counting(*shape, start=index) for index, (name, shape) in enumerate(SHAPES.items())}
JOIN = {"recipe": ["llama-meta", "llama-parts"], "inverse": True}


def save_parts(folder, count, embedding_axis=0):
    axes = dict.fromkeys(["wq", "wk", "wv", "w1", "w3", "output"], 0) | {"wo": 1, "w2": 1}
    axes["tok_embeddings"] = embedding_axis
    whole = wp.Recipe.open("llama-meta").plan(WEIGHTS, config=CONFIG).checkpoint.arrays()
    for index in range(count):
        part = {"rope.freqs": torch.ones(2)}
        for name, array in whole.items():
            axis = axes.get(name.split(".")[-2])
            part[name] = torch.tensor(array) if axis is None else torch.tensor(array).chunk(count, axis)[index].clone()
        torch.save(part, folder / f"consolidated.{index:02}.pth")
    (folder / "params.json").write_text(json.dumps(CONFIG))


@pytest.mark.parametrize(("count", "embedding_axis"), [(2, 1), (4, 0)])
def test_the_parts_are_joined(tmp_path, count, embedding_axis):
    save_parts(tmp_path, count, embedding_axis)
    wp.convert(tmp_path, tmp_path / "joined.npz", **JOIN)
    assert_same_bits(tmp_path / "joined.npz", WEIGHTS)


def test_one_part_is_not_taken_for_the_model(tmp_path):
    save_parts(tmp_path, 2)
    with pytest.raises(wp.RecipeError, match="one of several model-parallel parts"):
        wp.convert(tmp_path / "consolidated.00.pth", tmp_path / "half.npz", recipe="llama-meta", inverse=True)


def test_a_missing_last_part_is_noticed(tmp_path):
    save_parts(tmp_path, 4)
    (tmp_path / "consolidated.03.pth").unlink()
    with pytest.raises(wp.RecipeError, match="a part seems to be missing"):
        wp.convert(tmp_path, tmp_path / "joined.npz", **JOIN)


def test_keys_with_more_heads_than_the_config_says_are_refused():
    with pytest.raises(wp.RecipeError, match="axis 0 has size 16, which is not kv_heads"):
        wp.Recipe.open("llama-meta").plan(WEIGHTS, config={"n_heads": 8, "n_kv_heads": 2})
