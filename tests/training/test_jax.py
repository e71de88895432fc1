import os
import threading

import numpy as np
import pytest

import weightport as wp
from weightport.training import snapshots

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp = jax.numpy


@pytest.fixture
def manager(tmp_path):
    with wp.CheckpointManager(tmp_path) as made:
        yield made


def keys(seed):
    return {
        "one": jax.random.key(seed),
        "batch": jax.random.split(jax.random.key(seed), 3),
        "rbg": jax.random.key(seed, impl="rbg"),
        "unsafe": jax.random.key(seed, impl="unsafe_rbg"),
        "old": jax.random.PRNGKey(seed),
    }


@pytest.mark.parametrize("like", [lambda: keys(0), lambda: jax.eval_shape(lambda: keys(0)), lambda: None])
def test_each_kind_of_key_comes_back_and_draws_the_same(manager, like):
    manager.save(1, keys(1))
    restored = manager.restore(like=like()).state
    for name, key in keys(1).items():
        assert (restored[name].dtype, restored[name].shape) == (key.dtype, key.shape)
        pick = -1 if name == "batch" else ...
        assert jax.random.bits(restored[name][pick]) == jax.random.bits(key[pick])


def test_a_key_of_another_kind_is_refused(manager):
    manager.save(1, keys(1))
    fresh = keys(0)
    with pytest.raises(wp.LoadError, match=r"(?s)key<fry>, but the template has uint32:\n  one.*key<urbg>:\n  rbg"):
        manager.restore(like=fresh | {"one": fresh["old"], "rbg": fresh["unsafe"]})


def test_an_optax_state_comes_back_in_its_own_containers(manager):
    optimizer, params = optax.chain(optax.clip(1.0), optax.adam(0.1)), {"w": jnp.arange(3.0)}
    state = optimizer.init(params)
    for _ in range(2):
        _, state = optimizer.update(params, state)
    manager.save(2, {"optimizer": state})
    restored = manager.restore(like={"optimizer": optimizer.init(params)}).state["optimizer"]
    assert jax.tree.structure(restored) == jax.tree.structure(state)
    count = restored[1][0].count
    assert isinstance(count, jax.Array) and (count.shape, count.dtype, count) == ((), jnp.int32, 2)
    assert jax.tree.all(jax.tree.map(np.array_equal, *(optimizer.update(params, s) for s in (restored, state))))
    with pytest.raises(wp.LoadError, match=r"(?s)optimizer\.1\.0\.trace\.w.*optimizer\.1\.0\.mu\.w"):
        manager.restore(like={"optimizer": optax.chain(optax.clip(1.0), optax.sgd(0.1, 0.9)).init(params)})


def test_a_counter_may_be_a_number_on_one_side_and_an_array_on_the_other(manager):
    train_state = pytest.importorskip("flax.training.train_state")
    fresh = train_state.TrainState.create(apply_fn=None, params={"w": jnp.ones(2)}, tx=optax.adam(0.1))
    manager.save(1, jax.jit(lambda state: state.apply_gradients(grads=state.params))(fresh))
    assert manager.restore(like=fresh).state.step == 1
    manager.save(2, fresh.replace(step=7))
    step = manager.restore(like=jax.eval_shape(lambda: fresh)).state.step
    assert (step.dtype, step) == (jnp.int32, 7)


@pytest.mark.parametrize("abstract", [False, True])
def test_nnx_modules_with_their_optimizer_and_dropout_stream(manager, abstract):
    nnx = pytest.importorskip("flax.nnx")

    def make(seed):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: model(jnp.ones(2)).sum())(model))
        return model.layers[0].kernel[...]

    train(*(saved := make(0)))
    manager.save(1, {"nnx": saved, "epoch": 3})
    fresh = nnx.eval_shape(lambda: make(1)) if abstract else make(1)
    restored = manager.restore(like={"nnx": fresh, "epoch": 0}).state
    assert (restored["nnx"][0] is not fresh[0], restored["epoch"]) == (abstract, 3)
    np.testing.assert_array_equal(train(*restored["nnx"]), train(*saved))


def test_an_equinox_counter_is_restored_but_a_layers_mode_is_the_templates(manager):
    eqx = pytest.importorskip("equinox")

    class State(eqx.Module):
        model: eqx.nn.MLP
        dropout: eqx.nn.Dropout
        epoch: int

    saved = State(eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(0)), eqx.nn.Dropout(), 5)
    manager.save(1, saved)
    fresh = State(eqx.nn.MLP(2, 2, 3, 1, key=jax.random.key(1)), eqx.nn.Dropout(inference=True), 0)
    assert eqx.tree_equal(manager.restore(like=fresh).state, eqx.nn.inference_mode(saved))


def test_a_keras_model_with_its_optimizer(manager):
    keras = pytest.importorskip("keras")

    def make():
        model, optimizer = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]), keras.optimizers.Adam()
        optimizer.build(model.trainable_variables)
        return {"model": model, "optimizer": optimizer}

    def trained(state):
        variables = state["model"].trainable_variables
        state["optimizer"].apply([keras.ops.cos(variable) for variable in variables], variables)
        return state

    manager.save(1, saved := trained(make()), config={"dtypes": [jnp.bfloat16, np.float32, np.dtype("int8")]})
    restored = manager.restore(like=make())
    assert wp.diff(trained(restored.state), trained(saved)).ok
    assert restored.config == {"dtypes": ["bfloat16", "float32", "int8"]}


def test_a_compiled_keras_models_optimizer_is_built_for_restoring(manager):
    keras = pytest.importorskip("keras")

    def make():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
        model.compile("adam", "mse")
        return {"model": model, "optimizer": model.optimizer}

    saved = make()
    saved["optimizer"].apply(*[saved["model"].trainable_variables] * 2)
    manager.save(1, saved)
    assert wp.diff(manager.restore(like=make()).state, saved).ok


@pytest.mark.parametrize("subtree", ["", "model"])
def test_a_compiled_keras_model_brings_its_optimizer(manager, subtree):
    keras = pytest.importorskip("keras")

    def make(optimizer=None):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])
        if optimizer:
            model.compile(optimizer, "mse")
        return model

    def restored(model, step):
        return manager.restore(step, like=model, subtree=subtree).state

    (saved := make("adam")).optimizer.apply(*[saved.trainable_variables] * 2)
    for step, model in enumerate([make(), make("adam"), saved]):
        manager.save(step, {subtree: model} if subtree else model)
    assert wp.diff(restored(make("adam"), 2).optimizer, saved.optimizer).ok
    assert not any(restored(make("adam"), step).optimizer.built for step in (0, 1))
    assert wp.diff(restored(make(), 2), saved).ok
    assert wp.diff(wp.load(manager.folder, into=make(), subtree=subtree)[0], saved).ok
    with pytest.raises(wp.LoadError, match=r"optimizer\.vars"):
        restored(make("sgd"), 2)


def test_what_grows_comes_back_in_its_own_library(manager):
    hk = pytest.importorskip("haiku")
    (keys := hk.PRNGSequence(jax.random.key(1))).reserve(3)
    manager.save(1, {"losses": [jnp.ones(()), jnp.ones(()), np.ones(())], "best": keys.take(1), "keys": keys})
    restored = manager.restore(like={"losses": [], "best": None, "keys": hk.PRNGSequence(0)}).state
    assert [isinstance(loss, jax.Array) for loss in restored["losses"]] == [True, True, False]
    assert restored["best"][0].dtype == jax.random.key(0).dtype
    assert restored["keys"].take(4) == keys.take(4)


def test_a_background_save_copies_no_array_on_the_cpu_and_still_outlives_donation(manager, monkeypatch):
    update = jax.jit(lambda state: jax.tree.map(lambda array: array + 1, state), donate_argnums=0)
    state = jax.block_until_ready(update({"donated": jnp.zeros(1 << 20), "deleted": jnp.zeros(1 << 20)}))
    updated, ftruncate = threading.Event(), os.ftruncate
    monkeypatch.setattr(os, "ftruncate", lambda *args: updated.wait(30) and ftruncate(*args))
    monkeypatch.setattr(snapshots, "fill", lambda parts, _: parts and pytest.fail("an array was copied"))
    manager.save(1, state, background=True)
    state.pop("deleted").delete()
    jax.block_until_ready([update(update(state)), jnp.zeros(1 << 20)])
    updated.set()
    assert all((array == 1).all() for array in manager.restore().state.values())
