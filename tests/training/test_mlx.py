import pytest

import weightport as wp

nn = pytest.importorskip("mlx.nn")
optimizers = pytest.importorskip("mlx.optimizers")


def make(name="a", width=3):
    model = nn.Module()
    model[name] = nn.Linear(width, width)
    parts = [optimizers.Adam(0.1), optimizers.SGD(0.1, momentum=0.9)]
    return {"model": model, "optimizer": optimizers.MultiOptimizer(parts, [lambda _, value: value.ndim == 2])}


def trained(state):
    state["optimizer"].update(state["model"], state["model"].parameters())
    return state


@pytest.mark.parametrize("is_used", [False, True])
def test_an_optimizer_is_filled_whether_fresh_or_used(tmp_path, is_used):
    manager = wp.CheckpointManager(tmp_path)
    manager.save(1, saved := trained(make()))
    fresh = manager.restore(like=trained(make()) if is_used else make()).state
    assert wp.diff(trained(fresh)["model"], trained(saved)["model"]).ok
    with pytest.raises(wp.LoadError, match=r"states\.0\.a\.weight\.m"):
        manager.restore(like={"optimizer": trained(make(width=4))["optimizer"]}, allow_unused="model")


def test_a_recipe_needs_an_optimizer_that_knows_its_parameters(tmp_path):
    manager, recipe = wp.CheckpointManager(tmp_path), {"replace": {"a": "b"}, "rules": [], "otherwise": "keep"}
    manager.save(1, saved := trained(make("a")))
    fresh = make("b")
    with pytest.raises(wp.LoadError, match="init"):
        manager.restore(like=fresh, recipe=recipe)
    fresh["optimizer"].init(fresh["model"].trainable_parameters())
    manager.restore(like=fresh, recipe=recipe)
    assert wp.diff(trained(fresh)["model"].b, trained(saved)["model"].a).ok
