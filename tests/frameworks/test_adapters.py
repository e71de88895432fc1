"""Naming, reading, copying and refilling models and trees."""

import dataclasses
import subprocess
import sys
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import ml_dtypes
import mlx.core as mx
import mlx.nn as mnn
import numpy as np
import optax
import pytest
import torch
from flax import core, linen, nnx, struct
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weightport as wp
from weightport import frameworks
from weightport.frameworks import filling
from weightport.tensors.derived import External
from weightport.tensors.strided import InMemory


class KerasBlock(keras.Layer):
    def __init__(self):
        super().__init__()
        self.blocks = [keras.layers.Dense(3, kernel_initializer="ones"), keras.layers.Dropout(0.5, seed=0)]
        self.add_weight((2,), "zeros", name="loose")

    def build(self, shape):
        self.blocks[0].build(shape)

    def call(self, x):
        return self.blocks[0](x)


def keras_model():
    x = keras.Input((2,))
    hidden = keras.layers.Dense(2, kernel_initializer="ones")(x)
    model = keras.Model(
        x, KerasBlock()(2 * keras.layers.BatchNormalization(center=False, scale=False, name="bn")(hidden))
    )
    model.compile("sgd", "mse")
    return model


def nnx_model():
    linear = nnx.Linear(2, 3, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    return nnx.Sequential(linear, jax.nn.relu, nnx.Dropout(0.5, rngs=nnx.Rngs(1)))


def equinox_model():
    return eqx.nn.Sequential(
        [eqx.nn.Lambda(jax.nn.relu), eqx.nn.BatchNorm(2, "b", channelwise_affine=False, mode="batch")]
    )


MODELS = {
    "torch": (lambda: nn.Sequential(checkpoint_wrapper(nn.Linear(2, 3)), nn.ReLU()).bfloat16(), "0.weight 0.bias"),
    "mlx": (lambda: mnn.Sequential(mnn.ReLU(), mnn.Linear(300, 400)), "layers.1.weight layers.1.bias"),
    "nnx": (nnx_model, "layers.0.kernel layers.0.bias layers.2.rngs.key layers.2.rngs.count"),
    "equinox": (
        eqx.nn.make_with_state(equinox_model),
        "layers.1.batch_counter layers.1.batch_state_index.0 layers.1.batch_state_index.1",
    ),
    "keras": (
        keras_model,
        "dense.kernel dense.bias bn.moving_mean bn.moving_variance keras_block.blocks.0.kernel "
        "keras_block.blocks.0.bias keras_block.blocks.1.seed_generator.state keras_block.loose",
    ),
}


def sevens(tree):
    return {name: np.full_like(array, 7) for name, array in wp.open(tree).arrays().items()}


@pytest.mark.parametrize("framework", MODELS)
def test_a_model_has_its_attribute_names_and_round_trips(tmp_path, framework):
    build, names = MODELS[framework]
    model = build()
    with wp.open(model) as checkpoint:
        assert list(checkpoint) == names.split() and not checkpoint.extras
        assert checkpoint.metadata[frameworks.CONVENTION_KEY] == frameworks.name_of(model) == framework
    before = wp.open(model).arrays()

    changed, _ = wp.load(sevens(model), into=frameworks.copy(model), convention=framework)
    np.testing.assert_equal(wp.open(model).arrays(), before)
    wp.save(changed, tmp_path / "m.safetensors")
    loaded, _ = wp.load(tmp_path / "m.safetensors", into=model)
    np.testing.assert_equal(wp.open(loaded).arrays(), sevens(model))
    assert (loaded is model) == (framework != "equinox")


def test_a_keras_copy_runs_with_its_own_weights():
    model, x = keras_model(), np.ones((1, 2), np.float32)
    before = model(x)
    twin, _ = wp.load(sevens(model), into=frameworks.copy(model))
    assert np.array_equal(model(x), before) and not np.array_equal(twin(x), before)


@struct.dataclass
class TrainState:
    params: dict
    label: str = struct.field(pytree_node=False)


@dataclasses.dataclass(frozen=True)
class Plain:
    value: np.ndarray


def state_tree():
    params = {"w": jnp.ones(2, jnp.bfloat16), 3: None}
    return {
        "train": TrainState({"w": params["w"]}, "run"),
        "optimizer": optax.chain(optax.clip(1.0), optax.adam(0.1)).init({"w": params["w"]}),
        "frozen": core.freeze({"a.b": jnp.array(2.0)}),
        "keys": [jax.random.key(1), jax.random.key(2, impl="rbg")[None], jax.random.PRNGKey(3)],
        "variables": nnx.state(nnx_model()),
    }


@pytest.mark.parametrize("abstract", [False, True])
def test_a_tree_comes_back_new_in_its_own_containers(abstract):
    like = jax.eval_shape(state_tree) if abstract else state_tree()
    tree, _ = wp.load(sevens(state_tree()), into=like)
    assert jax.tree.structure(tree) == jax.tree.structure(like)
    assert jax.tree.map(jax.typeof, tree) == jax.tree.map(jax.typeof, state_tree())
    assert not any(leaf.committed for leaf in jax.tree.leaves(tree))
    np.testing.assert_equal(wp.open(tree).arrays(), sevens(tree))
    if not abstract:
        np.testing.assert_equal(wp.open(like).arrays(), wp.open(state_tree()).arrays())


def test_many_tiny_jax_arrays_are_like_a_few(monkeypatch):
    monkeypatch.setattr("weightport.frameworks.accelerators.xla._WORTH_COMPILING", 2)
    source = [np.full(3, i, ml_dtypes.bfloat16) for i in range(3)]
    like = [jnp.zeros(3, jnp.bfloat16), jnp.zeros(3, jnp.bfloat16), jax.device_put(source[0], jax.devices()[0])]
    tree, _ = wp.load(source, into=like)
    assert [(a.tolist(), a.dtype, a.committed) for a in tree] == [([i] * 3, jnp.bfloat16, i == 2) for i in range(3)]


def test_a_module_may_refer_back_to_its_holder():
    model = nnx.Dict(child=nnx.Dict(weight=nnx.Param(jnp.zeros(1))), bias=nnx.Param(jnp.zeros(1)))
    model.child.parent, model.child.ancestors = model, nnx.data([model])
    assert sorted(wp.open(model)) == ["bias", "child.weight"]


def test_paths_and_plain_values_are_kept():
    checkpoint = wp.open({"a": [np.ones(1), None], 3: (Plain(np.float32(2)),), "x.y": {}, "lr": 0.1})
    assert checkpoint.tree() == {"a": [np.ones(1), None], 3: ({"value": 2},), "x.y": {}, "lr": 0.1}


LIBRARIES = {
    "numpy": lambda array: array,
    "jax": jnp.asarray,
    "mlx": mx.array,
    "torch": lambda array: torch.tensor(array.astype(np.float32)).to(getattr(torch, array.dtype.name)),
}


@given(
    source=st.sampled_from(list(LIBRARIES)),
    target=st.sampled_from(list(LIBRARIES)),
    dtype=st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.bool_]),
    shape=st.sampled_from([(), (0, 2), (3,), (2, 3), (400, 700)]),
)
def test_any_librarys_array_fills_any_others(source, target, dtype, shape):
    values = np.asarray(np.random.default_rng(0).integers(-5, 5, shape[::-1])).astype(dtype)
    array = LIBRARIES[source](values)
    like = LIBRARIES[target](np.zeros(shape, dtype))
    tree, _ = wp.load({"a": array.T if len(shape) > 1 else array}, into={"a": like})
    found = frameworks.to_numpy(tree["a"])
    assert type(tree["a"]) is type(like) and found.dtype == dtype and np.array_equal(found, values.T)


def test_torch_memory_formats_broadcasts_and_extra_state():
    class Stateful(nn.Conv2d):
        note = "old"

        def get_extra_state(self):
            return {"note": self.note, "table": self.table * 2}

        def set_extra_state(self, state):
            self.note, self.table = state["note"], state["table"] / 2

    def build():
        model = Stateful(2, 3, 2)
        model.table = torch.randn(2)
        model.register_buffer("ids", torch.randn(2).expand(3, 2))
        return model

    source, model = build(), build().to(memory_format=torch.channels_last)
    source.note, source.ids = "new", torch.randn(3, 2)
    wp.load(source, into=model)
    assert model.weight.is_contiguous(memory_format=torch.channels_last) and model.note == "new"
    np.testing.assert_equal(wp.open(model).arrays(), wp.open(source).arrays())


def test_autograd_notices_a_load():
    model = nn.Linear(2, 2)
    loss = model(torch.ones(2, requires_grad=True)).sum()
    wp.load(nn.Linear(2, 2), into=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_old_arrays_go_while_new_ones_come(monkeypatch):
    monkeypatch.setattr(filling, "_ROUND_BYTES", 1)
    model = nnx.List([nnx.Param(jnp.full(4, float(i))) for i in range(4)])
    old = [weakref.ref(variable[...]) for variable in model]
    alive = []

    def fetch(_):
        alive.append(sum(reference() is not None for reference in old))
        return np.ones(4, np.float32)

    type = InMemory(np.float32(0)).type
    wp.load({str(i): External(fetch, (4,), type) for i in range(4)}, into=model)
    assert alive == [4, 3, 2, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (object, "neither a path nor a model"),
        (lambda: linen.Dense(2), "for Linen and Haiku, the parameters"),
        (lambda: {"w": torch.eye(2).to_sparse()}, "'w' cannot be used: it is sparse"),
        (lambda: {"w": np.array(["text"])}, "'w' cannot be used"),
        (lambda: nn.Linear(2, 2, device="meta"), "'weight' is abstract"),
        (lambda: {"w": (array := jnp.ones(2) + 1, array.delete())[0]}, "'w' cannot be used.*donated"),
    ],
)
def test_what_cannot_be_saved_is_named(tmp_path, build, message):
    with pytest.raises(wp.WeightportError, match=message):
        wp.save(build(), tmp_path / "m.safetensors")


def test_no_framework_is_imported_for_the_user():
    code = (
        "import sys, numpy as np, weightport as wp; wp.load({'a': np.ones(2)}, into={'a': np.zeros(2)});"
        "assert not {'torch', 'jax', 'mlx', 'flax', 'keras', 'equinox'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
