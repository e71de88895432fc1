import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from numpy.testing import assert_allclose, assert_array_equal

import weightport as wp
from tests.tracing.outline import call_at, calls_at, outline, weight_names

X = jnp.linspace(-2, 3, 12).reshape(3, 4)


class Model(nn.Module):
    def setup(self):
        self.layers = [nn.Dense(4), nn.BatchNorm(epsilon=1e-3)]

    def __call__(self, x, train=False):
        return self.layers[1](self.encode(x), use_running_average=not train)

    def encode(self, x):
        return self.layers[0](x)


def initial(seed):
    return Model().init(jax.random.key(seed), X)


OUTLINE = [("", None), ("layers_0", ""), ("layers_1", "")]
jitted = jax.jit(Model().apply)


@pytest.mark.parametrize("apply", [Model().apply, jitted, jax.checkpoint(Model().apply)], ids=["plain", "jit", "remat"])
def test_paths_line_up_with_every_collection(apply):
    variables = initial(0)
    expected = apply(variables, X)
    for _ in range(2):
        trace = wp.trace(variables, lambda variables: apply(variables, X))
        assert (trace.framework, outline(trace)) == ("linen", OUTLINE)
        norm = call_at(trace, "layers_1")
        assert weight_names(norm)["mean"] == "batch_stats.layers_1.mean"
        assert weight_names(norm)["scale"] == "params.layers_1.scale"
        assert (norm.kind, norm.attributes["eps"], norm.attributes["training"]) == ("batch_norm", 1e-3, False)
        assert_allclose(norm.outputs[""], expected, atol=1e-6)


def test_the_model_can_be_the_parameters_alone():
    variables = initial(0)
    trace = wp.trace(variables["params"], lambda params: Model().apply({**variables, "params": params}, X))
    assert weight_names(call_at(trace, "layers_1")) == {"scale": "layers_1.scale", "bias": "layers_1.bias"}


def test_two_networks_with_the_same_names_are_told_apart():
    def run(pair):
        return Model().apply(pair["second"], Model().apply(pair["first"], X, method="encode"))

    trace = wp.trace({"first": initial(0), "second": initial(1)}, run)
    assert [call.path for call in trace.calls][:4] == ["first", "first.layers_0", "second", "second.layers_0"]
    assert trace.calls[0].method == "encode"
    assert weight_names(trace.calls[3])["kernel"] == "second.params.layers_0.kernel"


def test_a_run_with_other_weights_is_refused():
    other = initial(1)
    with pytest.raises(wp.WeightportError, match="other weights"):
        wp.trace(initial(0), lambda _: Model().apply(other, X))


def test_the_module_is_not_the_model():
    with pytest.raises(wp.WeightportError, match="Give its variables"):
        wp.trace(Model().bind(initial(0)), lambda model: model(X))


def test_weights_may_be_cast_by_the_run():
    def run(variables):
        return Model().apply(jax.tree.map(lambda array: array.astype(jnp.bfloat16), variables), X)

    assert outline(wp.trace(initial(0), run)) == OUTLINE


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(4, kernel_init=nn.with_partitioning(nn.initializers.normal(1), (None, None)))(x), None


@pytest.mark.parametrize(("step", "axis"), [(Step, 0), (nn.remat(Step), 0), (nn.jit(Step), 1)])
def test_each_step_of_a_scan_names_its_slice(step, axis):
    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            options = {"split_rngs": {"params": True}, "metadata_params": {nn.PARTITION_NAME: None}}
            return nn.scan(step, variable_axes={"params": axis}, length=4, **options)(name="stack")(x, None)[0]

    variables = Stack().init(jax.random.key(0), X)
    trace = wp.trace(variables, lambda variables: jax.vmap(lambda x: Stack().apply(variables, x))(X))
    assert outline(trace) == [("", None)] + [("stack", ""), ("stack.Dense_0", "stack")] * 4
    for position, call in enumerate(calls_at(trace, "stack.Dense_0")):
        assert {weight.index for weight in call.weights.values()} == {(None,) * axis + (position,)}
        bias, kernel = (array for _, array in sorted(trace.weights_of(call).items()))
        assert_allclose(call.inputs["inputs"] @ kernel + bias, call.outputs[""], rtol=1e-4, atol=1e-4)


def test_plain_functions_of_a_tree_leave_only_weights_and_outputs():
    trace = wp.trace({"w": X}, lambda params: params["w"] * 2)
    assert (trace.calls, list(trace.weights)) == ((), ["w"])
    assert_array_equal(trace.outputs[""], X * 2)
