import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import weightport as wp
from examples import gencast
from examples.gencast import GRID, MESH, TRANSFORMER
from tests.examples.tables import spelt_out
from tests.recipes.helpers import assert_same_bits, counting, headers, shapes_of
from weightport.recipes import as_recipe

RECIPE, TO_TORCH = wp.Recipe.open("gencast"), as_recipe(["gencast", "gencast-torch"])
PARAMS = {"mlp/~/linear_0": {"w": counting(2, 3), "b": counting(3)}, "head": {"w": counting(3, 4)}}


def released_shapes():
    inputs = {
        f"{GRID}/encoder_edges_grid2mesh": 4,
        f"{MESH}/encoder_edges_mesh2grid": 4,
        GRID + "/encoder_nodes_{grid,mesh}_nodes": 267,
        f"{GRID}/processor_edges_0_grid2mesh": 1536,
        f"{MESH}/processor_edges_0_mesh2grid": 1536,
        f"{GRID}/processor_nodes_0_mesh_nodes": 1024,
        f"{MESH}/processor_nodes_0_grid_nodes": 1024,
        f"{GRID}/processor_nodes_0_grid_nodes": 512,
        f"{MESH}/processor_nodes_0_mesh_nodes": 512,
    }
    block = TRANSFORMER + "/block_{00..15}"
    kernels = {
        "fourier_features_mlp/~/mlp/~/linear_0": (64, 32),
        "fourier_features_mlp/~/mlp/~/linear_1": (32, 16),
        **{f"{name}_mlp/~/linear_0": (size, 512) for name, size in inputs.items()},
        **{f"{name}_mlp/~/linear_1": (512, 512) for name in inputs},
        **{f"{name}_norm_conditioning/linear": (16, 1024) for name in [*inputs, f"{TRANSFORMER}/transformer_final"]},
        f"{MESH}/decoder_nodes_grid_nodes_mlp/~/linear_0": (512, 512),
        f"{MESH}/decoder_nodes_grid_nodes_mlp/~/linear_1": (512, 84),
        block + "/mha_{proj_q,proj_k,proj_v,final}": (512, 512),
        block + "/ffw_up": (512, 2048),
        block + "/ffw_down": (2048, 512),
        **{f"{TRANSFORMER}/block_{i:02}/block_{i:02}_norm_conditioning{{,_1}}/linear": (16, 1024) for i in range(16)},
    }
    shapes = {f"params:{module}:w": shape for module, shape in spelt_out(kernels).items()}
    return shapes | {name[:-1] + "b": shape[1:] for name, shape in shapes.items() if "mha_proj" not in name}


def test_the_example():
    assert gencast.main() < 1e-5


def test_full_size_from_headers():
    shapes = released_shapes()
    plan = TO_TORCH.plan(headers(shapes))
    assert len(plan.checkpoint) == len(shapes)
    assert all(tensor.shape == shapes[plan.sources[name][0]][::-1] for name, tensor in plan.checkpoint.items())
    assert plan.sources["mesh_transformer.blocks.15.ffw_norm_conditioning.bias"] == (
        f"params:{TRANSFORMER}/block_15/block_15_norm_conditioning_1/linear:b",
    )
    back = TO_TORCH.inverse().plan(headers(shapes_of(plan.checkpoint)), {"configs": False})
    assert shapes_of(back.checkpoint) == shapes


@pytest.mark.parametrize("stored", [False, True])
def test_configs_come_as_a_tree_with_their_lists_in_order(tmp_path, stored):
    gencast.save_as_deepmind(PARAMS, source := tmp_path / "gencast.npz")
    converted = RECIPE.plan(source).checkpoint
    if stored:
        wp.save(converted, tmp_path / "gencast.safetensors")
        converted = wp.open(tmp_path / "gencast.safetensors")
    with converted:
        tree = converted.tree()
        assert_same_bits(RECIPE.inverse().plan(converted).checkpoint, source)
    assert_same_bits(tree["params"], PARAMS)
    assert tree["params"].keys() == PARAMS.keys()
    assert tree["task_config"] == {
        "input_variables": ["2m_temperature", "geopotential"],
        "pressure_levels": list(range(50, 651, 50)),
    }
    assert (tree["description"], tree["sampler_config"]) == ("A small stand-in.", {"churn_max_noise_level": np.inf})


def test_the_parameters_alone_load_into_a_haiku_tree(tmp_path):
    gencast.save_as_deepmind(PARAMS, tmp_path / "gencast.npz")
    template = jax.eval_shape(lambda: PARAMS)
    params, _ = wp.load(tmp_path / "gencast.npz", into=template, recipe=RECIPE, params={"configs": False})
    assert isinstance(params["head"]["w"], jax.Array)
    assert_same_bits(params, PARAMS)


class Unpicklable:
    def __reduce__(self):
        return pytest.fail, ("The tree definition was unpickled.",)


@pytest.fixture
def old_checkpoint(tmp_path):
    """A state, and the file that the old trainer wrote for it."""
    params = jax.tree.map(jnp.asarray, PARAMS) | {"embed": {"z": jnp.arange(5, dtype=jnp.bfloat16), "a": jnp.ones(5)}}
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(1e-3))
    state = {"params": params, "state": {"unused": None}, "optimizer_state": optimizer.init(params)}
    leaves, structure = jax.tree.flatten(state)
    leaves = [leaf + position for position, leaf in enumerate(leaves)]
    others = {"treedef": np.frombuffer(pickle.dumps(Unpicklable()), np.uint8), "step": 7, "config_json": "{}"}
    np.savez(tmp_path / "old.npz", **{f"leaf_{i}": leaf for i, leaf in enumerate(leaves)}, **others)
    return structure.unflatten(leaves), tmp_path / "old.npz"


def test_the_old_trainers_leaves_are_named_by_position(old_checkpoint):
    state, path = old_checkpoint
    template = jax.eval_shape(lambda: state)
    restored, report = wp.load(path, into=template, recipe=wp.Recipe.from_positions(template))
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    assert_same_bits(restored, state)
    assert sorted(report.dropped) == ["step", "treedef"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": {"extra": np.zeros(3)}}, "'leaf_16' matches nothing"),
        ({"params": {"w": np.zeros(5)}}, "expects leaf < 12"),
        ({"optimizer_state": np.zeros((11, 1)).tolist()}, "'leaf_1' is float32 .5., but the rule expects"),
        ({"state": object()}, "has a object at 'state'"),
    ],
)
def test_a_template_that_does_not_fit_is_refused(old_checkpoint, change, message):
    state, path = old_checkpoint
    with pytest.raises(wp.RecipeError, match=message):
        wp.Recipe.from_positions(state | change).plan(path)


def test_the_way_back_gives_numpy_the_members_that_deepmind_wrote(tmp_path):
    gencast.save_as_deepmind(PARAMS, source := tmp_path / "gencast.npz")
    wp.convert(source, tmp_path / "tree.safetensors", recipe="gencast")
    wp.convert(tmp_path / "tree.safetensors", tmp_path / "back.npz", recipe="gencast", inverse=True)
    with np.load(source) as wanted, np.load(tmp_path / "back.npz") as found:
        np.testing.assert_equal(dict(found), dict(wanted))
