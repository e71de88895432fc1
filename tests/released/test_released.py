"""What a release has stored opens whole in every later one. The folders here are never rewritten."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import weightport as wp
from tests.released import contents

CHECKPOINTS = {
    **{f"rich.{suffix}": (contents.rich_tree, contents.METADATA) for suffix in ("safetensors", "npz", "pt")},
    **{f"flat.{suffix}": (contents.flat, contents.LONG_METADATA) for suffix in ("safetensors", "npz", "pt")},
    **{f"tree.{suffix}": (contents.tree, contents.METADATA) for suffix in ("msgpack", "bpk", "mpk")},
    "nested.safetensors": (contents.nested, contents.METADATA),
    "sharded": (contents.rich_tree, contents.METADATA),
}


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


def spelt_out(tree):
    """A tree in which `==` also compares containers, dtypes and bits."""
    if isinstance(tree, np.ndarray):
        return tree.dtype.name, tree.shape, tree.tobytes()
    if isinstance(tree, dict):
        return {key: spelt_out(value) for key, value in tree.items()}
    return type(tree), [*map(spelt_out, tree)] if isinstance(tree, list | tuple) else tree


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_has_its_tree_and_metadata(release, name):
    tree, metadata = CHECKPOINTS[name]
    with wp.open(release / name) as checkpoint:
        assert spelt_out(checkpoint.tree()) == spelt_out(tree())
        assert checkpoint.metadata["note"] == metadata["note"]


@pytest.mark.parametrize("name", ["flat.safetensors", "flat.npz", "flat.pt"])
def test_checksums_still_find_a_flipped_bit(release, tmp_path, name):
    data = bytearray((release / name).read_bytes())
    data[data.index(contents.flat()["fc.weight"].tobytes()) + 40] ^= 1
    (tmp_path / name).write_bytes(data)
    assert wp.verify(release / name).checksummed == 2
    with pytest.raises(wp.ChecksumError):
        wp.verify(tmp_path / name)


@pytest.mark.parametrize("name", ["converted.safetensors", "converted.npz"])
def test_a_recipe_gives_the_same_output_and_its_record_undoes_it(release, name):
    recipe, source = wp.Recipe.open(release / "by-hand.yaml"), contents.recipe_source()
    assert wp.diff(recipe.plan(source, params={"heads": 2}).checkpoint, release / name).ok
    for inverse in (recipe.inverse(), wp.Recipe.open(release / "inverse.yaml")):
        assert wp.diff(inverse.plan(release / name).checkpoint, source).ok
    with pytest.raises(wp.RecipeError, match="already"):
        recipe.plan(release / name, params={"heads": 2})


@pytest.mark.parametrize("name", contents.BUILT_IN)
def test_a_built_in_recipe_undoes_its_output_without_a_config(release, name):
    plan = wp.Recipe.open(name).inverse().plan(release / f"{name}.safetensors")
    assert wp.diff(plan.checkpoint, contents.built_in_source(name)).ok


def test_guesses_stay_marked(release, tmp_path):
    recipe = wp.Recipe.open(release / "guessed.yaml")
    assert (len(recipe.rules), len(recipe.guessed)) == (2, 1)
    with pytest.raises(wp.RecipeError, match="guess"):
        wp.convert(dict.fromkeys("abc", contents.ramp(3)), tmp_path / "out.npz", recipe=recipe)


def test_a_verified_recipe_still_ports_the_model_that_a_trace_holds(release):
    pytest.importorskip("mlx.core")
    reference = wp.Trace.open(release / "torch.trace")
    model, _ = wp.load(reference.weights, into=contents.mlx_model(seed=9), recipe=release / "verified.yaml")
    assert wp.compare(reference, wp.trace(model, contents.run_mlx)).ok


def test_traces_compare(release):
    reference, right, wrong = (wp.Trace.open(release / f"{name}.trace") for name in ("torch", "mlx", "wrong-epsilon"))
    assert [call.path for call in reference.calls] == ["", "0", "1", "2"]
    norm = reference.calls[2]
    assert (norm.kind, norm.parent, norm.attributes["eps"]) == ("layer_norm", 0, 1e-5)
    np.testing.assert_allclose(reference.weights_of(norm)["bias"], contents.wave(6, seed=3), atol=1e-6)
    assert wp.compare(reference, right).ok
    first = wp.compare(reference, wrong).first
    assert first.path == "layers.1" and "epsilon" in first.cause


@pytest.mark.parametrize("name", ["jax-run", "torch-run", "mlx-run", "fsdp-run"])
def test_a_run_verifies_and_goes_on(release, tmp_path, name):
    manager = wp.CheckpointManager(shutil.copytree(release / name, tmp_path / name), keep=1)
    manager.verify()
    assert wp.verify(manager.folder).checksummed
    manager.save(3, {"epoch": 3})
    assert manager.steps() == [3]


def test_a_jax_step_has_its_state_config_and_metrics(release):
    jax = pytest.importorskip("jax")
    manager = wp.CheckpointManager(release / "jax-run", best_metric="loss")
    assert (manager.steps(), manager.best()) == ([1, 2], 1)
    restored, expected = manager.restore(1, like=contents.jax_state(0), config=contents.CONFIG), contents.jax_state(1)
    assert jax.tree.all(jax.tree.map(lambda a, b: np.all(a == b), restored.state, expected))
    assert (restored.config, restored.metrics) == (contents.CONFIG, {"loss": 0.25, "accuracy": None})
    assert manager.restore(1).state["rbg"] == expected["rbg"]


@pytest.mark.parametrize("name", ["torch-run", "fsdp-run"])
def test_a_torch_step_trains_on_as_if_it_had_never_stopped(release, name):
    torch = pytest.importorskip("torch")
    state, expected = contents.torch_state(0), contents.torch_state(2)
    wp.CheckpointManager(release / name).restore(like=state, allow_unused="generators")
    for each in (state, expected) * 2:
        contents.torch_step(each)
    torch.testing.assert_close(state["model"].state_dict(), expected["model"].state_dict(), atol=1e-4, rtol=0)


def test_each_process_kept_its_own_value(release):
    assert wp.CheckpointManager(release / "fsdp-run").restore(subtree="position").state == {0: 10, 1: 11}


def test_generators_draw_the_same_numbers(release):
    torch = pytest.importorskip("torch")
    restored = wp.CheckpointManager(release / "torch-run").restore(like=contents.generators(0), subtree="generators")
    draws = [
        [torch.rand((), generator=each.pop("torch")).item(), *(generator.random() for generator in each.values())]
        for each in (restored.state, contents.generators(2))
    ]
    assert draws[0] == draws[1]


def test_an_mlx_step_trains_on_as_if_it_had_never_stopped(release):
    mx = pytest.importorskip("mlx.core")
    expected, draw = contents.mlx_state(2), mx.random.uniform().item()
    state = wp.CheckpointManager(release / "mlx-run").restore(like=contents.mlx_state(0)).state
    assert mx.random.uniform().item() == draw
    for each in (state, expected):
        contents.mlx_step(each)
    assert wp.diff(state["model"], expected["model"], atol=1e-4).ok
