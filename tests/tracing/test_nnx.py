import jax
import jax.numpy as jnp
import ml_dtypes
import pytest
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal

import weightport as wp
from tests.tracing.outline import call_at, calls_at, outline, weight_names

X = jnp.linspace(-2, 3, 12).reshape(3, 4)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x)))


BLOCK = [("", None), ("linear", ""), ("norm", ""), ("dropout", "")]


def forward(model, x):
    return model(x)


@pytest.mark.parametrize("forward", [forward, nnx.jit(forward), nnx.remat(forward)], ids=["plain", "jit", "remat"])
def test_a_training_run_leaves_statistics_and_random_state_alone(forward):
    forward(Block(nnx.Rngs(0)), X)
    model = Block(nnx.Rngs(0))
    trace = wp.trace(model, lambda model: forward(model, X))
    assert (trace.framework, outline(trace)) == ("nnx", BLOCK)
    assert weight_names(call_at(trace, "norm")) == {name: f"norm.{name}" for name in ("mean", "var", "scale", "bias")}
    assert call_at(trace, "norm").attributes["training"] is True
    assert_array_equal(model.norm.mean[...], 0)
    assert nnx.graphdef(model) == nnx.graphdef(Block(nnx.Rngs(0)))
    assert_allclose(trace.outputs[""], model(X), atol=1e-5)


def test_each_step_of_a_scan_names_its_slice():
    class Stack(nnx.Module):
        def __init__(self):
            make = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))
            self.layers = make(jax.random.split(jax.random.key(0), 4))

        def __call__(self, x):
            return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.layers)

    trace = wp.trace(Stack(), lambda model: model(X))
    assert outline(trace) == [("", None)] + [("layers", "")] * 4
    assert [str(call.weights["kernel"]) for call in trace.calls[1:]] == [f"layers.kernel[{i}]" for i in range(4)]


def test_an_ensemble_under_vmap_is_one_call_with_whole_weights():
    model = nnx.vmap(lambda key: nnx.Linear(4, 2, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 5))
    (call,) = wp.trace(model, lambda model: nnx.vmap(lambda member: member(X))(model)).calls
    assert (call.inputs["inputs"].shape, call.outputs[""].shape) == ((3, 4), (5, 3, 2))
    assert weight_names(call) == {"kernel": "kernel", "bias": "bias"}


def test_a_shared_table_and_its_second_method():
    class Tied(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(7, 4, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
            self.head = self.embed

        def __call__(self, tokens):
            return self.head.attend(self.embed(tokens))

    trace = wp.trace(Tied(), lambda model: nnx.merge(*nnx.split(model))(jnp.arange(3)))
    assert [call.method for call in calls_at(trace, "embed")] == ["__call__", "attend"]
    assert trace.calls[0].weights == {}
    assert trace.outputs[""].dtype == ml_dtypes.bfloat16


def test_a_run_of_another_model_is_refused():
    other = Block(nnx.Rngs(1))
    with pytest.raises(wp.WeightportError, match="called no module"):
        wp.trace(Block(nnx.Rngs(0)), lambda _: other(X))


def test_a_bare_state_is_refused():
    graphdef, state = nnx.split(Block(nnx.Rngs(0)))
    with pytest.raises(wp.WeightportError, match="Give the module"):
        wp.trace(state, lambda state: nnx.merge(graphdef, state)(X))
