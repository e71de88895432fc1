"""Plain, stacked and bidirectional recurrent layers, which torch keeps in one module and others in several."""

import jax
import keras
import mlx.core as mx
import mlx.nn as mnn
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import weightport as wp

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
BLANK = {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}  # The random ones take long to compile.


def in_keras(layer):
    layer.build(X.shape)
    return layer, lambda model: model(X)


def in_nnx(build):
    return nnx.eval_shape(lambda: build(nnx.Rngs(0))), lambda model: model(X)


def in_linen(module):
    return jax.eval_shape(module.init, jax.random.key(0), X), lambda variables: module.apply(variables, X)


def keras_lstm():
    return keras.layers.LSTM(4, return_sequences=True, **BLANK)


def keras_stack():
    return keras.layers.RNN([keras.layers.LSTMCell(4, **BLANK) for _ in range(2)], return_sequences=True)


def mlx_stack():
    model = mnn.Sequential(mnn.LSTM(4, 4), mnn.LSTM(4, 4))
    return model, lambda model: model.layers[1](model.layers[0](mx.array(X))[0])[0]


def nnx_bidirectional(rngs):
    return nnx.Bidirectional(*(nnx.RNN(nnx.OptimizedLSTMCell(4, 4, rngs=rngs)) for _ in range(2)))


PLAIN, STACKED, BIDIRECTIONAL = (nn.RNN, {}), (nn.LSTM, {"num_layers": 2}), (nn.LSTM, {"bidirectional": True})
CASES = {
    "plain-mlx": (PLAIN, lambda: (mnn.RNN(4, 4), lambda model: model(mx.array(X)))),
    "plain-nnx": (PLAIN, lambda: in_nnx(lambda rngs: nnx.RNN(nnx.SimpleCell(4, 4, rngs=rngs)))),
    "plain-linen": (PLAIN, lambda: in_linen(linen.RNN(linen.SimpleCell(4)))),
    "plain-keras": (PLAIN, lambda: in_keras(keras.layers.SimpleRNN(4, return_sequences=True, **BLANK))),
    "stacked-mlx": (STACKED, mlx_stack),
    "stacked-keras": (STACKED, lambda: in_keras(keras_stack())),
    "bidirectional-nnx": (BIDIRECTIONAL, lambda: in_nnx(nnx_bidirectional)),
    "bidirectional-keras": (BIDIRECTIONAL, lambda: in_keras(keras.layers.Bidirectional(keras_lstm()))),
}


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_layer_matches_torch_both_ways(case):
    (cls, settings), build = CASES[case]
    reference, blank = (cls(4, 4, batch_first=True, **settings) for _ in range(2))
    expected = reference(torch.tensor(X))[0]
    like, run = build()
    model, _ = wp.load(reference, into=like)
    np.testing.assert_allclose(run(model), expected, atol=1e-5)
    np.testing.assert_allclose(wp.load(model, into=blank)[0](torch.tensor(X))[0], expected, atol=1e-5)
