"""T5 in Haiku: its own RMS norm, a fused key and value in cross-attention, and position biases held by each stack."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, reordered, swapped, transposed
from benchmarks.ports.frameworks import HAIKU
from benchmarks.ports.reference import Reference, token_ids


def buckets(length, count, limit, causal):
    """Near offsets get a bucket each, and far ones share buckets that widen."""
    offset = np.arange(length)[None] - np.arange(length)[:, None]
    if causal:
        side, distance = 0, np.maximum(-offset, 0)
    else:
        count //= 2
        side, distance = (offset > 0) * count, np.abs(offset)
    near = count // 2
    far = near + (np.log(np.maximum(distance, 1) / near) / np.log(limit / near) * (count - near)).astype(int)
    return side + np.where(distance < near, distance, np.minimum(far, count - 1))


def attend(q, k, v, heads, bias=0):
    q, k, v = (part.reshape(*part.shape[:2], heads, -1) for part in (q, k, v))
    logits = jnp.einsum("bqhd,bkhd->bhqk", q, k) + bias
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits), v)
    return mixed.reshape(*mixed.shape[:2], -1)


class RmsNorm(hk.Module):
    def __call__(self, x):
        gain = hk.get_parameter("gain", x.shape[-1:], x.dtype, init=jnp.ones)
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.mean(wide**2, axis=-1, keepdims=True) + 1e-6)
        return normed.astype(x.dtype) * gain


class Part(hk.Module):
    def __init__(self, config, name):
        super().__init__(name=name)
        self.config = config


class SelfAttention(Part):
    def __call__(self, x, bias):
        inner = self.config.num_heads * self.config.d_kv
        q = hk.Linear(inner, with_bias=False, name="query")(x)
        k = hk.Linear(inner, with_bias=False, name="key")(x)
        v = hk.Linear(inner, with_bias=False, name="value")(x)
        return hk.Linear(x.shape[-1], with_bias=False, name="merge")(attend(q, k, v, self.config.num_heads, bias))


class CrossAttention(Part):
    def __call__(self, x, memory):
        inner = self.config.num_heads * self.config.d_kv
        k, v = jnp.split(hk.Linear(2 * inner, with_bias=False, name="key_value")(memory), 2, axis=-1)
        q = hk.Linear(inner, with_bias=False, name="query")(x)
        return hk.Linear(x.shape[-1], with_bias=False, name="merge")(attend(q, k, v, self.config.num_heads))


class Mlp(Part):
    def __call__(self, x):
        hidden = jax.nn.relu(hk.Linear(self.config.d_ff, with_bias=False, name="widen")(x))
        return hk.Linear(x.shape[-1], with_bias=False, name="narrow")(hidden)


class Layer(Part):
    def __call__(self, x, bias, memory):
        x += SelfAttention(self.config, name="self_attn")(RmsNorm(name="self_norm")(x), bias)
        if memory is not None:
            x += CrossAttention(self.config, name="cross_attn")(RmsNorm(name="cross_norm")(x), memory)
        return x + Mlp(self.config, name="mlp")(RmsNorm(name="mlp_norm")(x))


class Stack(Part):
    def __call__(self, x, memory=None):
        config, length, causal = self.config, x.shape[1], memory is not None
        count = config.relative_attention_num_buckets
        table = hk.get_parameter("rel_bias", (config.num_heads, count), x.dtype, init=jnp.zeros)
        bias = table[:, buckets(length, count, config.relative_attention_max_distance, causal)]
        if causal:
            bias = jnp.where(np.tri(length, dtype=bool), bias, -jnp.inf)
        for i in range(config.num_layers):
            x = Layer(config, name=f"layer_{i}")(x, bias, memory)
        return RmsNorm(name="out_norm")(x)


def transform(config):
    def forward(source, target):
        embed = hk.Embed(config.vocab_size, config.d_model, name="vocab")
        memory = Stack(config, name="enc")(embed(source))
        x = Stack(config, name="dec")(embed(target), memory)
        return (x * config.d_model**-0.5) @ embed.embeddings.T

    return hk.without_apply_rng(hk.transform(forward))


def create(config):
    tokens = jnp.zeros((1, 1), int)
    return transform(config).init(jax.random.key(0), tokens, tokens)


def run(params, config, input_ids, decoder_input_ids):
    return transform(config).apply(params, input_ids, decoder_input_ids)


def map_weights(state, config):
    def kernel(name):
        return state[f"{name}.weight"].T

    weights = {"vocab.embeddings": state["shared.weight"]}
    for stack, side in {"enc": "encoder", "dec": "decoder"}.items():
        weights[f"{stack}.rel_bias"] = kernel(f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias")
        weights[f"{stack}/out_norm.gain"] = state[f"{side}.final_layer_norm.weight"]
        norms = ["self_norm", "mlp_norm"] if side == "encoder" else ["self_norm", "cross_norm", "mlp_norm"]
        for i in range(config.num_layers):
            ours, theirs = f"{stack}/layer_{i}", f"{side}.block.{i}.layer"
            for j, norm in enumerate(norms):
                weights[f"{ours}/{norm}.gain"] = state[f"{theirs}.{j}.layer_norm.weight"]
            for linear, part in {"query": "q", "key": "k", "value": "v", "merge": "o"}.items():
                weights[f"{ours}/self_attn/{linear}.w"] = kernel(f"{theirs}.0.SelfAttention.{part}")
            weights[f"{ours}/mlp/widen.w"] = kernel(f"{theirs}.{len(norms) - 1}.DenseReluDense.wi")
            weights[f"{ours}/mlp/narrow.w"] = kernel(f"{theirs}.{len(norms) - 1}.DenseReluDense.wo")
            if side == "decoder":
                q, k, v, o = (kernel(f"{theirs}.1.EncDecAttention.{part}") for part in "qkvo")
                weights[f"{ours}/cross_attn/query.w"] = q
                weights[f"{ours}/cross_attn/key_value.w"] = np.concatenate([k, v], axis=1)
                weights[f"{ours}/cross_attn/merge.w"] = o
    return weights


def faults(config):
    first, last = "enc/layer_0", f"dec/layer_{config.num_layers - 1}"
    return [
        Fault("bias_table_reshaped", "enc", Cause.RESHAPED, changed("enc.rel_bias", lambda t: t.T.reshape(t.shape))),
        Fault("decoder_bias_not_loaded", "dec", Cause.NEVER_LOADED, never_loaded("dec.rel_bias")),
        Fault("query_transposed", f"{last}/cross_attn/query", Cause.TRANSPOSED,
              transposed(f"{last}/cross_attn/query.w")),
        Fault("key_and_value_swapped", f"{last}/cross_attn/key_value", Cause.SWAPPED_PARTS,
              reordered(f"{last}/cross_attn/key_value.w", [1, 0], axis=1)),
        Fault("self_and_cross_output_swapped", "dec/layer_0/self_attn/merge", Cause.SWAPPED_WEIGHTS,
              swapped("dec/layer_0/self_attn/merge", "dec/layer_0/cross_attn/merge")),
        Fault("gain_plus_one", f"{first}/self_norm", Cause.GAIN_OFFSET, Edit("* gain", "* (1 + gain)")),
        Fault("epsilon", f"{first}/self_norm", Cause.EPSILON, Edit("1e-6", "1e-4")),
        Fault("norm_in_bfloat16", f"{first}/self_norm", Cause.PRECISION,
              Edit("x.astype(jnp.float32)", "x.astype(jnp.bfloat16)")),
        Fault("scaled_attention", f"{first}/self_attn", Cause.ATTENTION_SCALE,
              Edit("q, k) + bias", "q, k) / q.shape[-1] ** 0.5 + bias")),
        Fault("gelu_for_relu", f"{first}/mlp", Cause.ACTIVATION, Edit("jax.nn.relu", "jax.nn.gelu")),
        Fault("norm_subtracts_mean", f"{first}/self_norm", None,
              Edit("        normed = wide", "        wide -= wide.mean(-1, keepdims=True)\n        normed = wide")),
        Fault("logits_not_scaled", "", None, Edit(" * config.d_model**-0.5", "")),
    ]  # fmt: skip


FRAMEWORK = HAIKU
REFERENCE = Reference(
    hub="google-t5/t5-small",
    architecture="T5ForConditionalGeneration",
    tiny={
        "vocab_size": 97,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 56,
        "num_layers": 2,
        "num_heads": 4,
        "relative_attention_num_buckets": 12,
    },
    inputs=lambda config, rng: {"input_ids": token_ids(config, rng), "decoder_input_ids": token_ids(config, rng, 7)},
)
