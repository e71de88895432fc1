import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import weightport as wp
from tests.tracing.outline import call_at, calls_at, outline, weight_names

X = jnp.linspace(-2, 3, 12).reshape(3, 4)
KEYS = jax.random.split(jax.random.key(0), 3)


class Block(eqx.Module):
    norm: eqx.nn.LayerNorm
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, key):
        self.norm = eqx.nn.LayerNorm(4)
        self.linear = eqx.nn.Linear(4, 4, key=key)
        self.dropout = eqx.nn.Dropout(0.5, inference=True)

    def __call__(self, x, *, key=None):
        return x + self.dropout(self.linear(self.norm(x)))


BLOCK = [("", None), ("norm", ""), ("linear", ""), ("dropout", "")]


@eqx.filter_jit(donate="all")
def jitted(model, x):
    return jax.vmap(model)(x)


@pytest.mark.parametrize(
    "run",
    [
        lambda model: jax.vmap(model)(X),
        lambda model: jitted(model, jnp.array(X)),
        lambda model: eqx.filter_vmap(eqx.filter_jit(model))(X),
        lambda model: jax.vmap(eqx.filter_checkpoint(model))(X),
        lambda model: jax.vmap(model, in_axes=1)(X.T),
        lambda model: eqx.filter_value_and_grad(lambda model: jax.vmap(model)(X).sum())(model)[0],
    ],
    ids=["vmap", "jit", "filter_vmap", "checkpoint", "in_axes", "grad"],
)
def test_transforms_give_one_call_with_the_batch_first(run):
    run(Block(KEYS[0]))  # Warm every cache.
    model = Block(KEYS[0])
    for _ in range(2):
        trace = wp.trace(model, run)
        assert (trace.framework, outline(trace)) == ("equinox", BLOCK)
        assert_array_equal(trace.calls[0].inputs["x"], X)
        assert_allclose(call_at(trace, "norm").outputs[""], jax.vmap(model.norm)(X), atol=1e-6)
        assert weight_names(call_at(trace, "linear")) == {"weight": "linear.weight", "bias": "linear.bias"}
    assert eqx.tree_equal(model, Block(KEYS[0]))


def test_random_keys_are_not_inputs():
    for key in (jax.random.key(0), jax.random.PRNGKey(0)):
        trace = wp.trace(Block(KEYS[0]), lambda model, key=key: model(X[0], key=key))
        assert list(trace.calls[0].inputs) == ["x"]
    assert call_at(trace, "dropout").attributes == {"p": 0.5, "rate": 0.5, "inference": True, "training": False}


def scan(blocks, x, wrap=lambda step: step, reverse=False):
    arrays, rest = eqx.partition(blocks, eqx.is_array)
    return jax.lax.scan(wrap(lambda x, part: (eqx.combine(part, rest)(x), None)), x, arrays, reverse=reverse)[0]


@pytest.mark.parametrize("wrap", [lambda step: step, jax.checkpoint], ids=["plain", "checkpoint"])
@pytest.mark.parametrize("reverse", [False, True])
def test_each_step_of_a_scan_names_its_slice(wrap, reverse):
    blocks = eqx.filter_vmap(Block)(KEYS)
    trace = wp.trace(blocks, lambda blocks: jax.vmap(lambda x: scan(blocks, x, wrap, reverse))(X))
    assert outline(trace) == BLOCK * 3
    linears = calls_at(trace, "linear")
    assert [call.weights["weight"].index for call in linears] == [(0,), (1,), (2,)][:: -1 if reverse else 1]
    for call in linears:
        weights = trace.weights_of(call)
        assert_allclose(call.inputs["x"] @ weights["weight"].T + weights["bias"], call.outputs[""], atol=1e-5)
    # Fresh norms are all alike, so only their neighbours can tell.
    assert [call.weights["bias"].index for call in calls_at(trace, "norm")] == [
        c.weights["bias"].index for c in linears
    ]


def stack_and_scan(model, x):
    arrays, rest = eqx.partition(model.layers, eqx.is_array)
    return scan(eqx.combine(jax.tree.map(lambda *parts: jnp.stack(parts), *arrays), rest[0]), x)


def reuse_one_checkpoint(model, x):
    arrays, rest = eqx.partition(model.layers, eqx.is_array)
    step = jax.checkpoint(lambda part, x: eqx.combine(part, rest[0])(x))
    for part in arrays:
        x = step(part, x)
    return x


@pytest.mark.parametrize("apply", [stack_and_scan, reuse_one_checkpoint])
def test_listed_layers_that_share_staged_code_keep_their_names(apply):
    model = eqx.nn.Sequential([Block(key) for key in KEYS])
    trace = wp.trace(model, lambda model: apply(model, X[0]))
    plain = wp.trace(model, lambda model: model(X[0]))
    assert [(call.path, call.weights) for call in trace.calls] == [
        (call.path, call.weights) for call in plain.calls[1:]
    ]


def test_one_object_in_two_places_has_two_names():
    block = Block(KEYS[0])
    trace = wp.trace(eqx.nn.Sequential([block, block]), lambda model: model(X[0]))
    assert weight_names(call_at(trace, "layers.1.linear"))["bias"] == "layers.1.linear.bias"


def test_jitted_methods_and_modules_as_results():
    class Result(eqx.Module):
        y: jax.Array

    class Coder(eqx.Module):
        block: Block

        @eqx.filter_jit
        def encode(self, x):
            return Result(self.block(x))

    trace = wp.trace(Coder(Block(KEYS[0])), lambda model: model.encode(X[0]))
    assert [(call.path, call.method) for call in trace.calls[:2]] == [("", "encode"), ("block", "__call__")]
    assert list(trace.calls[0].inputs) == ["x"]
    assert list(trace.outputs) == ["y"]


def test_batch_norm_owns_its_statistics_and_the_state_stays_usable():
    def run(pair):
        model, state = pair
        return jax.vmap(model, in_axes=(0, None), out_axes=(0, None), axis_name="batch")(X, state)[0]

    make = eqx.nn.make_with_state(lambda: eqx.nn.Sequential([eqx.nn.BatchNorm(4, "batch", mode="batch")]))
    pair = make()
    trace = wp.trace(pair, run)
    assert [list(call.inputs) for call in trace.calls] == [["x"], ["x"]]
    assert {weight.name for weight in trace.calls[1].weights.values()} == set(trace.weights)
    assert_allclose(trace.outputs[""], run(pair), atol=1e-5)


def test_a_run_that_ignores_its_argument_is_refused():
    model = Block(KEYS[0])
    with pytest.raises(wp.WeightportError, match="must use its argument"):
        wp.trace(model, lambda _: model(X[0]))


def test_half_of_a_partition_is_refused():
    arrays, rest = eqx.partition(Block(KEYS[0]), eqx.is_array)
    with pytest.raises(wp.WeightportError, match="Trace the whole model"):
        wp.trace(arrays, lambda arrays: eqx.combine(arrays, rest)(X[0]))


def test_numpy_inputs_and_weights_become_jax_arrays_as_under_jit():
    class Shifted(eqx.Module):
        table: np.ndarray

        def __call__(self, tokens):
            return jax.vmap(lambda token: self.table[token])(tokens.at[0].set(2))

    trace = wp.trace(Shifted(np.asarray(X)), lambda model: eqx.filter_jit(lambda m, x: m(x))(model, np.arange(2)))
    assert_array_equal(trace.outputs[""], np.asarray(X)[[2, 1]])


def test_an_error_in_the_run_undoes_everything():
    before = vars(Block)["__call__"]
    with pytest.raises(ValueError, match="shape"):
        wp.trace(Block(KEYS[0]), lambda model: model(np.ones(5)))
    assert vars(Block)["__call__"] is before
    assert not jax.config.jax_disable_jit
