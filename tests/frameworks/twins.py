"""Each kind of layer in each framework, with unequal sizes. All take and give batches with the channels last."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import mlx.core as mx
import mlx.nn as mnn
import numpy as np
import torch
from flax import linen, nnx
from torch import nn

KERNELS = {1: (3,), 2: (3, 2), 3: (2, 3, 5)}
INPUTS = {
    **dict.fromkeys(["linear", "layer_norm", "rms_norm", "attention", "cross_attention", "lstm", "gru"], (2, 5, 6)),
    **dict.fromkeys(["conv1", "transposed1", "batch_norm", "group_norm"], (2, 7, 4)),
    **dict.fromkeys(["conv2", "transposed2", "grouped", "depthwise", "grouped_transposed"], (2, 7, 6, 4)),
    **dict.fromkeys(["conv3", "transposed3"], (2, 4, 5, 6, 4)),
    "embedding": (2, 5),
}


def example(case):
    generator = np.random.default_rng(0)
    if case == "embedding":
        return generator.integers(9, size=INPUTS[case])
    return generator.normal(size=INPUTS[case]).astype(np.float32)


def by_rank(prefix, make):
    return {f"{prefix}{rank}": lambda rank=rank, size=size: make(rank, size) for rank, size in KERNELS.items()}


class Torch:
    layers = {  # noqa: RUF012
        "linear": lambda: nn.Linear(6, 3),
        **by_rank("conv", lambda rank, size: getattr(nn, f"Conv{rank}d")(4, 7, size)),
        **by_rank("transposed", lambda rank, size: getattr(nn, f"ConvTranspose{rank}d")(4, 7, size, stride=2)),
        "grouped": lambda: nn.Conv2d(4, 10, (3, 2), groups=2),
        "depthwise": lambda: nn.Conv2d(4, 12, (3, 2), groups=4),
        "grouped_transposed": lambda: nn.ConvTranspose2d(4, 10, (3, 2), stride=2, groups=2),
        "embedding": lambda: nn.Embedding(9, 4),
        "layer_norm": lambda: nn.LayerNorm(6),
        "rms_norm": lambda: nn.RMSNorm(6, eps=1e-5),
        "group_norm": lambda: nn.GroupNorm(2, 4),
        "batch_norm": lambda: nn.BatchNorm1d(4),
        "attention": lambda: nn.MultiheadAttention(6, 2, batch_first=True),
        "cross_attention": lambda: nn.MultiheadAttention(6, 2, kdim=4, vdim=4, batch_first=True),
        "lstm": lambda: nn.LSTM(6, 3, batch_first=True),
        "gru": lambda: nn.GRU(6, 4, batch_first=True),
    }

    def build(self, case, seed=0):
        torch.manual_seed(seed)
        layer = self.layers[case]().eval()
        for name, tensor in layer.state_dict().items():
            if tensor.is_floating_point():
                tensor.uniform_(0.5 if name == "running_var" else -1, 1)
        return layer

    @torch.no_grad()
    def run(self, case, layer, x):
        x = torch.tensor(x)
        if "attention" in case:
            return layer(x, memory(case, x), memory(case, x))[0].numpy()
        if case in ("lstm", "gru"):
            return layer(x)[0].numpy()
        return (layer(x.movedim(-1, 1)).movedim(1, -1) if has_channels(case) else layer(x)).numpy()


def has_channels(case):
    return INPUTS[case][-1] == 4


def memory(case, x):
    return x[..., 1:, :4] if case == "cross_attention" else x[..., 1:, :]


def unrolled(step, state, x):
    outputs = []
    for position in range(x.shape[-2]):
        state, output = step(state, x[..., position, :])
        outputs.append(output)
    return jnp.stack(outputs, -2)


class Mlx:
    layers = {  # noqa: RUF012
        "linear": lambda: mnn.Linear(6, 3),
        **by_rank("conv", lambda rank, size: getattr(mnn, f"Conv{rank}d")(4, 7, size if rank > 1 else 3)),
        **by_rank("transposed", lambda n, size: getattr(mnn, f"ConvTranspose{n}d")(4, 7, size if n > 1 else 3, 2)),
        "grouped": lambda: mnn.Conv2d(4, 10, (3, 2), groups=2),
        "depthwise": lambda: mnn.Conv2d(4, 12, (3, 2), groups=4),
        "embedding": lambda: mnn.Embedding(9, 4),
        "layer_norm": lambda: mnn.LayerNorm(6),
        "rms_norm": lambda: mnn.RMSNorm(6),
        "group_norm": lambda: mnn.GroupNorm(2, 4, pytorch_compatible=True),
        "batch_norm": lambda: mnn.BatchNorm(4),
        "attention": lambda: mnn.MultiHeadAttention(6, 2, bias=True),
        "cross_attention": lambda: mnn.MultiHeadAttention(6, 2, key_input_dims=4, bias=True),
        "lstm": lambda: mnn.LSTM(6, 3),
        "gru": lambda: mnn.GRU(6, 4),
    }

    def build(self, case):
        return self.layers[case]().eval()

    def run(self, case, layer, x):
        x = mx.array(x)
        if "attention" in case:
            return layer(x, memory(case, x), memory(case, x))
        return layer(x)[0] if case == "lstm" else layer(x)


class Nnx:
    def __init__(self):
        def layer(cls, *args, **settings):
            return lambda: nnx.eval_shape(lambda: cls(*args, rngs=nnx.Rngs(0), **settings))

        def transposed(size, **settings):
            return layer(nnx.ConvTranspose, 4, 7, size, (2,) * len(size), padding="VALID", **settings)

        self.layers = {
            "linear": layer(nnx.Linear, 6, 3),
            **{f"conv{n}": layer(nnx.Conv, 4, 7, size, padding="VALID") for n, size in KERNELS.items()},
            **{f"transposed{n}": transposed(size, transpose_kernel=n == 1) for n, size in KERNELS.items()},
            "grouped": layer(nnx.Conv, 4, 10, (3, 2), padding="VALID", feature_group_count=2),
            "depthwise": layer(nnx.Conv, 4, 12, (3, 2), padding="VALID", feature_group_count=4),
            "embedding": layer(nnx.Embed, 9, 4),
            "layer_norm": layer(nnx.LayerNorm, 6, epsilon=1e-5),
            "rms_norm": layer(nnx.RMSNorm, 6, epsilon=1e-5),
            "group_norm": layer(nnx.GroupNorm, 4, 2, epsilon=1e-5),
            "batch_norm": layer(nnx.BatchNorm, 4, use_running_average=True),
            "attention": layer(nnx.MultiHeadAttention, 2, 6, decode=False),
            "cross_attention": layer(nnx.MultiHeadAttention, 2, 6, in_kv_features=4, decode=False),
            "lstm": layer(nnx.LSTMCell, 6, 3),
        }

    def build(self, case):
        return self.layers[case]()

    def run(self, case, layer, x):
        def call(layer, x):
            if case == "lstm":
                return unrolled(layer, (jnp.zeros((2, 3)),) * 2, x)
            return layer(x, memory(case, x)) if "attention" in case else layer(x)

        return nnx.jit(call)(layer, x)


class Linen:
    def __init__(self):
        def transposed(size, **settings):
            return linen.ConvTranspose(7, size, (2,) * len(size), "VALID", **settings)

        self.layers = {
            "linear": linen.Dense(3),
            **{f"conv{n}": linen.Conv(7, size, padding="VALID") for n, size in KERNELS.items()},
            **{f"transposed{n}": transposed(size, transpose_kernel=n == 1) for n, size in KERNELS.items()},
            "grouped": linen.Conv(10, (3, 2), padding="VALID", feature_group_count=2),
            "depthwise": linen.Conv(12, (3, 2), padding="VALID", feature_group_count=4),
            "embedding": linen.Embed(9, 4),
            "layer_norm": linen.LayerNorm(1e-5),
            "rms_norm": linen.RMSNorm(1e-5),
            "group_norm": linen.GroupNorm(2, epsilon=1e-5),
            "batch_norm": linen.BatchNorm(use_running_average=True),
            "attention": linen.MultiHeadDotProductAttention(2),
            "cross_attention": linen.MultiHeadDotProductAttention(2),
            "lstm": linen.RNN(linen.OptimizedLSTMCell(3)),
            "gru": linen.RNN(linen.GRUCell(4)),
        }

    def _inputs(self, case, x):
        return (x, memory(case, x)) if "attention" in case else (x,)

    def build(self, case):
        return jax.eval_shape(self.layers[case].init, jax.random.key(0), *self._inputs(case, example(case)))

    def run(self, case, variables, x):
        return jax.jit(self.layers[case].apply)(variables, *self._inputs(case, x))


class Haiku:
    def __init__(self):
        def attend(case):
            return lambda x: hk.MultiHeadAttention(2, 3, w_init=jnp.zeros)(x, memory(case, x), memory(case, x))

        def convolve(size):
            return lambda x: hk.ConvND(len(size), 7, size, padding="VALID")(x)

        def transposed(size):
            return lambda x: hk.ConvNDTranspose(len(size), 7, size, 2, padding="VALID")(x)

        def swapped(cell):
            return lambda state, x: cell(x, state)[::-1]

        functions = {
            "linear": lambda x: hk.Linear(3)(x),
            **{f"conv{n}": convolve(size) for n, size in KERNELS.items()},
            **{f"transposed{n}": transposed(size) for n, size in KERNELS.items()},
            "grouped": lambda x: hk.Conv2D(10, (3, 2), padding="VALID", feature_group_count=2)(x),
            "depthwise": lambda x: hk.DepthwiseConv2D(3, (3, 2), padding="VALID")(x),
            "embedding": lambda x: hk.Embed(9, 4)(x),
            "layer_norm": lambda x: hk.LayerNorm(-1, True, True)(x),
            "rms_norm": lambda x: hk.RMSNorm(-1)(x),
            "group_norm": lambda x: hk.GroupNorm(2)(x),
            "batch_norm": lambda x: hk.BatchNorm(True, True, 0.9)(x, is_training=hk.running_init()),
            "attention": attend("attention"),
            "cross_attention": attend("cross_attention"),
            "lstm": lambda x: unrolled(swapped(hk.LSTM(3)), hk.LSTMState(*jnp.zeros((2, 2, 3))), x),
        }
        self.layers = {case: hk.transform_with_state(function) for case, function in functions.items()}

    def build(self, case):
        return jax.eval_shape(self.layers[case].init, jax.random.key(0), example(case))

    def run(self, case, parameters_and_state, x):
        return jax.jit(self.layers[case].apply)(*parameters_and_state, None, x)[0]


class Equinox:
    def __init__(self):
        def keyed(cls, *args, **settings):
            return lambda: cls(*args, key=jax.random.key(0), **settings)

        biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
        self.layers = {
            "linear": keyed(eqx.nn.Linear, 6, 3),
            **{f"conv{n}": keyed(eqx.nn.Conv, n, 4, 7, size) for n, size in KERNELS.items()},
            **{f"transposed{n}": keyed(eqx.nn.ConvTranspose, n, 4, 7, size, 2) for n, size in KERNELS.items()},
            "grouped": keyed(eqx.nn.Conv2d, 4, 10, (3, 2), groups=2),
            "depthwise": keyed(eqx.nn.Conv2d, 4, 12, (3, 2), groups=4),
            "grouped_transposed": keyed(eqx.nn.ConvTranspose2d, 4, 10, (3, 2), 2, groups=2),
            "embedding": keyed(eqx.nn.Embedding, 9, 4),
            "layer_norm": lambda: eqx.nn.LayerNorm(6),
            "rms_norm": lambda: eqx.nn.RMSNorm(6, use_bias=False),
            "group_norm": lambda: eqx.nn.GroupNorm(2, 4),
            "batch_norm": eqx.nn.make_with_state(lambda: eqx.nn.BatchNorm(4, "batch", inference=True, mode="batch")),
            "attention": keyed(eqx.nn.MultiheadAttention, 2, 6, **biases),
            "cross_attention": keyed(eqx.nn.MultiheadAttention, 2, 6, key_size=4, value_size=4, **biases),
            "lstm": keyed(eqx.nn.LSTMCell, 6, 3),
            "gru": keyed(eqx.nn.GRUCell, 6, 4),
        }

    def build(self, case):
        return eqx.filter_eval_shape(self.layers[case])

    def run(self, case, layer, x):
        def one(layer, x):
            if "attention" in case:
                return layer(x, memory(case, x), memory(case, x))
            if case == "lstm":
                return unrolled(lambda state, x: (new := layer(x, state), new[0]), (jnp.zeros(3),) * 2, x)
            if case == "gru":
                return unrolled(lambda state, x: (layer(x, state),) * 2, jnp.zeros(4), x)
            if case == "batch_norm":
                return layer[0](x.T, layer[1])[0].T
            return jnp.moveaxis(layer(jnp.moveaxis(x, -1, 0)), 0, -1) if has_channels(case) else jax.vmap(layer)(x)

        return eqx.filter_jit(lambda layer, x: jax.vmap(lambda row: one(layer, row))(x))(layer, x)


class Keras:
    def __init__(self):
        layers, zeros = keras.layers, {"kernel_initializer": "zeros"}
        recurrent = {"return_sequences": True, "recurrent_initializer": "zeros", **zeros}
        self.layers = {
            "linear": lambda: layers.Dense(3, **zeros),
            **by_rank("conv", lambda rank, size: getattr(layers, f"Conv{rank}D")(7, size, **zeros)),
            **by_rank("transposed", lambda rank, size: getattr(layers, f"Conv{rank}DTranspose")(7, size, 2, **zeros)),
            "grouped": lambda: layers.Conv2D(10, (3, 2), groups=2, **zeros),
            "depthwise": lambda: layers.DepthwiseConv2D((3, 2), depth_multiplier=3, depthwise_initializer="zeros"),
            "embedding": lambda: layers.Embedding(9, 4, "zeros"),
            "layer_norm": lambda: layers.LayerNormalization(epsilon=1e-5),
            "rms_norm": lambda: layers.RMSNormalization(epsilon=1e-5),
            "group_norm": lambda: layers.GroupNormalization(2, epsilon=1e-5),
            "batch_norm": lambda: layers.BatchNormalization(epsilon=1e-5),
            "attention": lambda: layers.MultiHeadAttention(2, 3, **zeros),
            "cross_attention": lambda: layers.MultiHeadAttention(2, 3, **zeros),
            "lstm": lambda: layers.LSTM(3, **recurrent),
            "gru": lambda: layers.GRU(4, **recurrent),
        }

    def build(self, case):
        layer, x = self.layers[case](), example(case)
        layer.build(x.shape, memory(case, x).shape) if "attention" in case else layer.build(x.shape)
        return layer

    def run(self, case, layer, x):
        return jax.jit(lambda x: layer(x, memory(case, x)) if "attention" in case else layer(x))(x)


TORCH = Torch()
TWINS = {"mlx": Mlx(), "nnx": Nnx(), "linen": Linen(), "haiku": Haiku(), "equinox": Equinox(), "keras": Keras()}
