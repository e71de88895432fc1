import haiku as hk
import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import weightport as wp
from tests.tracing.outline import call_at, outline, weight_names

X = jnp.linspace(-2, 3, 12).reshape(3, 4)
KEY = jax.random.key(0)


def transformed(function):
    return hk.without_apply_rng(hk.transform(function))


def test_paths_are_the_keys_of_the_tree():
    mlp = transformed(lambda x: hk.nets.MLP([4, 2])(x))
    params, apply = mlp.init(KEY, X), jax.jit(mlp.apply)
    expected = apply(params, X)
    trace = wp.trace(params, lambda params: jax.vmap(apply, (None, 0))(params, X))
    assert trace.framework == "haiku"
    assert outline(trace) == [("mlp", None), ("mlp/~/linear_0", "mlp"), ("mlp/~/linear_1", "mlp")]
    last = call_at(trace, "mlp/~/linear_1")
    assert (last.kind, list(last.inputs)) == ("linear", ["inputs"])
    assert_allclose(trace.weights_of(last)["w"], params["mlp/~/linear_1"]["w"])
    assert_allclose(last.outputs[""], expected, atol=1e-6)
    with pytest.raises(wp.WeightportError, match="other weights"):
        wp.trace(mlp.init(jax.random.key(1), X), lambda _: apply(params, X))


def test_batch_norm_owns_its_moving_averages():
    net = hk.transform_with_state(lambda x, training: hk.BatchNorm(True, True, 0.9)(x, is_training=training))
    params, state = net.init(KEY, X, True)
    model = {"params": params, "state": state}
    (call,) = wp.trace(model, lambda model: net.apply(model["params"], model["state"], None, X, False)[0]).calls
    assert (call.path, call.attributes["training"]) == ("batch_norm", False)
    assert weight_names(call)["~/mean_ema.average"] == "state.batch_norm/~/mean_ema.average"


def test_each_step_of_a_layer_stack_names_its_slice():
    def forward(x):
        for name in ("first", "second"):
            x = hk.layer_stack(2, name=name)(lambda x: hk.Linear(4)(x))(x)
        return x

    net = transformed(forward)
    trace = wp.trace(net.init(KEY, X), lambda params: net.apply(params, X))
    expected = [(f"{name}/linear", f"{name}/linear.w[{i}]") for name in ("first", "second") for i in range(2)]
    assert [(call.path, weight_names(call)["w"]) for call in trace.calls] == expected


def test_a_cell_unrolled_over_time_is_called_once_a_step():
    def forward(steps):
        core = hk.VanillaRNN(4)
        return hk.dynamic_unroll(core, steps, core.initial_state(None))[0]

    net = transformed(forward)
    trace = wp.trace(net.init(KEY, X), lambda params: net.apply(params, X))
    steps = [call.outputs["0"] for call in trace.calls if (call.path, call.method) == ("vanilla_rnn", "__call__")]
    assert_allclose(steps, trace.outputs[""])
