"""DINOv2 in Flax Linen: automatic names, the library's per-head attention, and bare layer scales."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, swapped
from benchmarks.ports.frameworks import LINEN
from benchmarks.ports.reference import Reference, images


class Residual(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        width = x.shape[-1]
        y = nn.MultiHeadDotProductAttention(self.heads)(nn.LayerNorm()(x))
        x += y * self.param("gamma1", nn.initializers.ones, (width,))
        y = nn.Dense(4 * width)(nn.LayerNorm()(x))
        y = nn.Dense(width)(nn.gelu(y, approximate=False))
        return x + y * self.param("gamma2", nn.initializers.ones, (width,))


class Backbone(nn.Module):
    width: int
    heads: int
    depth: int
    patch: int

    @nn.compact
    def __call__(self, image):
        x = nn.Conv(self.width, (self.patch, self.patch), self.patch, padding="VALID")(image)
        x = x.reshape(len(x), -1, self.width)
        summary = self.param("summary", nn.initializers.zeros, (self.width,))
        x = jnp.concatenate([jnp.tile(summary, (len(x), 1, 1)), x], axis=1)
        x += self.param("where", nn.initializers.zeros, (1, *x.shape[1:]))
        for _ in range(self.depth):
            x = Residual(self.heads)(x)
        return nn.LayerNorm(epsilon=1e-6)(x)


def define(config):
    return Backbone(config.hidden_size, config.num_attention_heads, config.num_hidden_layers, config.patch_size)


@functools.partial(jax.jit, static_argnums=(0, 1))
def initialize(backbone, size):
    return backbone.init(jax.random.key(0), jnp.zeros((1, size, size, 3)))["params"]


def create(config):
    return initialize(define(config), config.image_size)


def run(params, config, pixel_values):
    return define(config).apply({"params": params}, pixel_values.transpose(0, 2, 3, 1))


def map_weights(state, config):
    width, heads = config.hidden_size, config.num_attention_heads
    weights = {
        "summary": state["embeddings.cls_token"][0, 0],
        "where": state["embeddings.position_embeddings"],
        "Conv_0.kernel": state["embeddings.patch_embeddings.projection.weight"].transpose(2, 3, 1, 0),
        "Conv_0.bias": state["embeddings.patch_embeddings.projection.bias"],
        "LayerNorm_0.scale": state["layernorm.weight"],
        "LayerNorm_0.bias": state["layernorm.bias"],
    }
    for i in range(config.num_hidden_layers):
        ours, theirs = f"Residual_{i}", f"encoder.layer.{i}"
        for j in range(2):
            weights |= {
                f"{ours}.gamma{j + 1}": state[f"{theirs}.layer_scale{j + 1}.lambda1"],
                f"{ours}.LayerNorm_{j}.scale": state[f"{theirs}.norm{j + 1}.weight"],
                f"{ours}.LayerNorm_{j}.bias": state[f"{theirs}.norm{j + 1}.bias"],
                f"{ours}.Dense_{j}.kernel": state[f"{theirs}.mlp.fc{j + 1}.weight"].T,
                f"{ours}.Dense_{j}.bias": state[f"{theirs}.mlp.fc{j + 1}.bias"],
            }
        ours, theirs = f"{ours}.MultiHeadDotProductAttention_0", f"{theirs}.attention"
        for part in ("query", "key", "value"):
            weights[f"{ours}.{part}.kernel"] = state[f"{theirs}.{part[0]}_proj.weight"].T.reshape(width, heads, -1)
            weights[f"{ours}.{part}.bias"] = state[f"{theirs}.{part[0]}_proj.bias"].reshape(heads, -1)
        weights[f"{ours}.out.kernel"] = state[f"{theirs}.o_proj.weight"].T.reshape(heads, -1, width)
        weights[f"{ours}.out.bias"] = state[f"{theirs}.o_proj.bias"]
    return weights


def faults(config):
    last = f"Residual_{config.num_hidden_layers - 1}"
    value = f"{last}.MultiHeadDotProductAttention_0.value"
    return [
        Fault("patch_kernel_reshaped", "Conv_0", Cause.RESHAPED,
              changed("Conv_0.kernel", lambda k: k.transpose(3, 2, 0, 1).reshape(k.shape))),
        Fault("value_not_transposed", value, Cause.TRANSPOSED,
              changed(f"{value}.kernel", lambda k: k.reshape(len(k), -1).T.reshape(k.shape))),
        Fault("layer_scales_swapped", "Residual_1", Cause.SWAPPED_WEIGHTS,
              swapped("Residual_1.gamma1", "Residual_1.gamma2")),
        Fault("layer_scale_not_loaded", last, Cause.NEVER_LOADED, never_loaded(f"{last}.gamma2")),
        Fault("gain_plus_one", "LayerNorm_0", Cause.GAIN_OFFSET, changed("LayerNorm_0.scale", lambda gain: gain + 1)),
        Fault("default_gelu", "Residual_0", Cause.ACTIVATION, Edit(", approximate=False", "")),
        Fault("attention_in_bfloat16", "Residual_0.MultiHeadDotProductAttention_0", Cause.PRECISION,
              Edit("Attention(self.heads)", "Attention(self.heads, dtype=jnp.bfloat16)")),
        Fault("summary_token_last", "", None,
              Edit("1, 1)), x], axis=1)", "1, 1)), x][::-1], axis=1)")),
    ]  # fmt: skip


FRAMEWORK = LINEN
REFERENCE = Reference(
    hub="facebook/dinov2-small",
    architecture="Dinov2Model",
    tiny={"image_size": 15, "patch_size": 5, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4},
    inputs=lambda config, rng: images(config.image_size, rng, batch=1),
    output="last_hidden_state",
)
