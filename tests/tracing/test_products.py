import equinox as eqx
import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import weightport as wp
from tests.tracing.outline import outline, weight_names

RANDOM = np.random.default_rng(0)
X, W, STACK = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(2, 3, 4), (6, 4), (3, 4, 4)])


def assert_is_the_product(call):
    assert (call.type, call.kind, call.path, weight_names(call)) == ("product", "linear", "w", {"weight": "w"})
    assert_allclose(call.inputs["x"], X)
    assert_allclose(call.outputs[""].reshape(2, 3, 6), X @ W.T, atol=1e-5)


@pytest.mark.parametrize(
    "multiply",
    [
        lambda w: jnp.asarray(X) @ w.T,
        jax.jit(lambda w: jnp.einsum("hdi,bti->bhtd", w.reshape(2, 3, 4), X)),
        lambda w: jax.vmap(jax.vmap(lambda x: w @ x))(X),
        lambda w: jax.vmap(jax.checkpoint(lambda x: x @ w.T))(X),
    ],
    ids=["matmul", "einsum", "vmap", "checkpoint"],
)
def test_a_plain_jax_function_has_its_features_last(multiply):
    multiply(W)
    for params in ({"w": W}, {"w": jnp.asarray(W)}):
        (call,) = wp.trace(params, lambda params: multiply(params["w"]), products=True).calls
        assert_is_the_product(call)


def test_a_scan_over_a_raw_stack_names_its_slices():
    def run(params):
        return jax.lax.scan(lambda x, w: (x @ w.astype(jnp.bfloat16), None), jnp.asarray(X), params["w"], reverse=True)[
            0
        ]

    trace = wp.trace({"w": jnp.asarray(STACK)}, run, products=True)
    assert [weight_names(call)["weight"] for call in trace.calls] == ["w[2]", "w[1]", "w[0]"]


def test_a_jax_convolution():
    kernel = jnp.ones((5, 3, 2))
    trace = wp.trace({"k": kernel}, lambda params: jax.lax.conv(X, params["k"], (1,), "VALID"), products=True)
    assert [(call.kind, call.outputs[""].shape) for call in trace.calls] == [("conv", (2, 5, 3))]


class EquinoxLayer(eqx.Module):
    w: jax.Array
    out: eqx.nn.Linear

    def __call__(self, x):
        return self.out(self.w @ x)


class TorchLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.out = torch.nn.Parameter(torch.tensor(W)), torch.nn.Linear(6, 2)

    def forward(self, x):
        return self.out(x @ self.w.T.float()) + (x @ self.w[:2].T) + (x @ x.mT).sum()


class MlxLayer(mlx.nn.Module):
    def __init__(self):
        super().__init__()
        self.w, self.out = mx.array(W), mlx.nn.Linear(6, 2)

    def __call__(self, x):
        return self.out(x @ self.w.T.astype(x.dtype))


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (lambda: EquinoxLayer(W, eqx.nn.Linear(6, 2, key=jax.random.key(0))), lambda m: jax.vmap(jax.vmap(m))(X)),
        (TorchLayer, lambda model: model(torch.tensor(X))),
        (MlxLayer, lambda model: model(mx.array(X))),
    ],
    ids=["equinox", "torch", "mlx"],
)
def test_only_products_that_no_layer_shows_are_added(make, run):
    model = make()
    trace = wp.trace(model, run, products=True)
    assert outline(trace) == [("", None), ("w", ""), ("out", "")]
    assert_is_the_product(trace.calls[1])
    assert weight_names(trace.calls[0]) == {"w": "w"}
    assert outline(wp.trace(model, run)) == [("", None), ("out", "")]
    assert outline(wp.trace(model, run, products=True, limit=2)) == [("", None), ("w", "")]


def test_the_projections_inside_torch_attention():
    x = torch.tensor(X)
    trace = wp.trace(torch.nn.MultiheadAttention(4, 2), lambda model: model(x, x, x), products=True)
    assert [weight_names(call) for call in trace.calls[1:]] == [
        {"weight": "in_proj_weight", "bias": "in_proj_bias"},
        {"weight": "out_proj.weight", "bias": "out_proj.bias"},
    ]
