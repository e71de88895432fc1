"""LSTM and GRU cells between frameworks. Each framework's own run of the loaded cell is the oracle."""

import os

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import mlx.core as mx
import mlx.nn
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import weightport as wp
from tests.inference.small_models import Net, arrays, assert_same, example, on, randomized

os.environ.setdefault("KERAS_BACKEND", "jax")

STEPS, STATE, KEY = example(2, 4, 5), jnp.asarray(example(2, 7)), jax.random.key(0)


def torch_network(kind, **options):
    return Net(lambda net, x: net.rnn(x)[0], rnn=kind(5, 7, batch_first=True, **options))


def two_steps(step, state):
    return step(jnp.asarray(STEPS[:, 1]), step(jnp.asarray(STEPS[:, 0]), state)[0])[1]


def torch_lstm():
    def forward(net, x):
        return net.cell(x[:, 1], net.cell(x[:, 0], (torch.tensor(np.asarray(STATE)),) * 2))[0]

    return Net(forward, cell=nn.LSTMCell(5, 7)), on(STEPS)


def torch_gru():
    def forward(net, x):
        return net.cell(x[:, 1], net.cell(x[:, 0], torch.tensor(np.asarray(STATE))))

    return Net(forward, cell=nn.GRUCell(5, 7)), on(STEPS)


def haiku_lstm():
    def forward():
        cell = hk.LSTM(7)
        return two_steps(lambda x, state: cell(x, state)[::-1], hk.LSTMState(STATE, STATE))

    net = hk.without_apply_rng(hk.transform(forward))
    return net.init(KEY), net.apply


def linen_cell(cell, state):
    def run(variables):
        return two_steps(lambda x, carry: cell.apply(variables, carry, x), state)

    return cell.init(KEY, state, STEPS[:, 0]), run


def linen_lstm():
    return linen_cell(linen.LSTMCell(7), (STATE, STATE))


def linen_gru():
    return linen_cell(linen.GRUCell(7), STATE)


def equinox_gru():
    def run(cell):
        return two_steps(lambda x, state: (jax.vmap(cell)(x, state),) * 2, STATE)

    return eqx.nn.GRUCell(5, 7, key=KEY), run


def keras_gru():
    import keras

    cell = keras.layers.GRUCell(7)
    cell.build((2, 5))
    return cell, lambda cell: two_steps(lambda x, state: cell(x, state)[::-1], [STATE])


def with_random_weights(model):
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.4, array.shape) for name, array in arrays(model).items() if "seed" not in name}
    return wp.load(weights, into=model)[0]


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch_lstm, haiku_lstm),
        (torch_lstm, linen_lstm),
        (haiku_lstm, torch_lstm),
        (haiku_lstm, linen_lstm),
        (linen_lstm, haiku_lstm),
        (torch_gru, keras_gru),
        (torch_gru, equinox_gru),
        (keras_gru, linen_gru),
        (linen_gru, torch_gru),
        (equinox_gru, keras_gru),
    ],
)
def test_builtin_cells_need_no_run(source, target):
    (reference, run_reference), (model, run) = source(), target()
    reference = with_random_weights(reference)
    model, _ = wp.load(reference, into=model, recipe=wp.infer(reference, model))
    np.testing.assert_allclose(run(model), run_reference(reference), atol=1e-5)


def test_a_bias_that_the_target_cannot_hold_makes_a_guess():
    recipe = wp.infer(torch_gru()[0], nnx.GRUCell(5, 7, rngs=nnx.Rngs(0)))
    assert recipe.guessed and "no place for a bias" in recipe.text


def test_directions_and_layers_are_told_apart_by_the_run():
    class Port(mlx.nn.Sequential):
        def __call__(self, x):
            for backward, forward in (self.layers[2:], self.layers[:2]):
                behind = backward(x[:, ::-1])[0][:, ::-1]
                x = mx.concatenate([forward(x)[0], behind], -1)
            return x

    reference = randomized(torch_network(nn.LSTM, num_layers=2, bidirectional=True))
    port = Port(*(mlx.nn.LSTM(inputs, 7) for inputs in (14, 14, 5, 5)))
    wp.port(reference, port, run_reference=on(STEPS), run=lambda model: model(mx.array(STEPS)))
    weights = arrays(reference)
    summed = weights["rnn.bias_ih_l1"] + weights["rnn.bias_hh_l1"]
    assert_same(arrays(port), {"layers.2.Wh": weights["rnn.weight_hh_l0_reverse"], "layers.1.bias": summed})
    assert all(rule.guessed for rule in wp.infer(reference, port).rules)


HANDWRITTEN = {
    "raw": (
        lambda: {"a": torch.ones(7, 28), "b": torch.ones(5, 28), "c": torch.ones(28)},
        lambda net, x, h: x @ net.b + h @ net.a + net.c,
    ),
    "linear": (
        lambda: {"a": nn.Linear(5, 28), "b": nn.Linear(7, 28, bias=False)},
        lambda net, x, h: net.a(x) + net.b(h),
    ),
    "state first in one matrix": (lambda: {"a": nn.Linear(12, 28)}, lambda net, x, h: net.a(torch.cat([h, x], -1))),
}


@pytest.mark.parametrize("style", HANDWRITTEN)
def test_a_handwritten_lstm_with_its_gates_in_another_order(style):
    members, gates = HANDWRITTEN[style]

    def forward(net, steps):
        h, c, outputs = torch.zeros(2, 7), torch.zeros(2, 7), []
        for x in steps.unbind(1):
            output, candidate, keep, forget = gates(net, x, h).chunk(4, -1)
            c = forget.sigmoid() * c + keep.sigmoid() * candidate.tanh()
            h = output.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, 1)

    reference, port = randomized(torch_network(nn.LSTM)), Net(forward, **members())
    assert wp.infer(reference, port).guessed
    wp.port(reference, port, run_reference=on(STEPS), run=on(STEPS))
    torch.testing.assert_close(on(STEPS)(port), on(STEPS)(reference))
