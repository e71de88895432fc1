"""GPT-2 in Flax Linen: layers stacked for `scan`, separate q, k and v where the reference fuses them, under `jit`."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, swapped
from benchmarks.ports.frameworks import LINEN
from benchmarks.ports.reference import Reference, token_ids


class CausalAttention(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x):
        batch, length, width = x.shape
        split = (batch, length, self.heads, -1)
        v = nn.Dense(width, name="to_v")(x).reshape(split)
        q = nn.Dense(width, name="to_q")(x).reshape(split)
        k = nn.Dense(width, name="to_k")(x).reshape(split)
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
        scores = jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", nn.softmax(scores), v)
        return nn.Dense(width, name="to_out")(mixed.reshape(x.shape))


class FeedForward(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1], name="expand")(x))
        return nn.Dense(x.shape[-1], name="contract")(hidden)


class Layer(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x, _):
        x += CausalAttention(self.heads, name="mixer")(nn.LayerNorm(epsilon=1e-5, name="pre_mixer")(x))
        x += FeedForward(name="ff")(nn.LayerNorm(epsilon=1e-5, name="pre_ff")(x))
        return x, None


class Gpt(nn.Module):
    vocabulary: int
    context: int
    width: int
    heads: int
    depth: int

    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(self.vocabulary, self.width, name="tokens")
        positions = self.param("positions", nn.initializers.normal(0.01), (self.context, self.width))
        x = embed(tokens) + positions[: tokens.shape[1]]
        stack = nn.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth)
        x, _ = stack(self.heads, name="stack")(x, None)
        return embed.attend(nn.LayerNorm(epsilon=1e-5, name="out_norm")(x))


def define(config):
    return Gpt(config.vocab_size, config.n_positions, config.n_embd, config.n_head, config.n_layer)


@functools.partial(jax.jit, static_argnums=0)
def initialize(gpt):
    return gpt.init(jax.random.key(0), jnp.zeros((1, 1), int))


@functools.partial(jax.jit, static_argnums=0)
def predict(gpt, variables, tokens):
    return gpt.apply(variables, tokens)


def create(config):
    return initialize(define(config))


def run(variables, config, input_ids):
    return predict(define(config), variables, input_ids)


def map_weights(state, config):
    def stacked(name):
        return np.stack([state[f"transformer.h.{i}.{name}"] for i in range(config.n_layer)])

    weights = {
        "tokens.embedding": state["transformer.wte.weight"],
        "positions": state["transformer.wpe.weight"],
        "out_norm.scale": state["transformer.ln_f.weight"],
        "out_norm.bias": state["transformer.ln_f.bias"],
    }
    for ours, theirs in {"pre_mixer": "ln_1", "pre_ff": "ln_2"}.items():
        weights[f"stack.{ours}.scale"] = stacked(f"{theirs}.weight")
        weights[f"stack.{ours}.bias"] = stacked(f"{theirs}.bias")
    # GPT-2 stores its matrices as [in, out], as Flax does.
    for leaf, their_leaf in {"kernel": "weight", "bias": "bias"}.items():
        q, k, v = np.split(stacked(f"attn.c_attn.{their_leaf}"), 3, axis=-1)
        weights |= {
            f"stack.mixer.to_q.{leaf}": q,
            f"stack.mixer.to_k.{leaf}": k,
            f"stack.mixer.to_v.{leaf}": v,
            f"stack.mixer.to_out.{leaf}": stacked(f"attn.c_proj.{their_leaf}"),
            f"stack.ff.expand.{leaf}": stacked(f"mlp.c_fc.{their_leaf}"),
            f"stack.ff.contract.{leaf}": stacked(f"mlp.c_proj.{their_leaf}"),
        }
    return {f"params.{name}": weight for name, weight in weights.items()}


def faults(config):
    def last_transposed(kernels):
        return np.concatenate([kernels[:-1], kernels[-1:].swapaxes(1, 2)])

    def last_layers_swapped(weights):
        order = [*range(config.n_layer - 2), -1, -2]
        return {name: weight[order] for name, weight in weights.items() if name.startswith("params.stack.")}

    return [
        Fault("last_output_transposed", "stack.mixer.to_out", Cause.TRANSPOSED,
              changed("params.stack.mixer.to_out.kernel", last_transposed)),
        Fault("transposed_then_reshaped", "stack.ff.expand", Cause.RESHAPED,
              changed("params.stack.ff.expand.kernel", lambda kernel: kernel.swapaxes(1, 2).reshape(kernel.shape))),
        Fault("last_layers_swapped", "stack.pre_mixer", Cause.SWAPPED_LAYERS, last_layers_swapped),
        Fault("key_and_value_swapped", "stack.mixer.to_v", Cause.SWAPPED_WEIGHTS,
              swapped("params.stack.mixer.to_k", "params.stack.mixer.to_v")),
        Fault("final_bias_not_loaded", "out_norm", Cause.NEVER_LOADED, never_loaded("params.out_norm.bias")),
        Fault("default_epsilon", "stack.pre_mixer", Cause.EPSILON,
              Edit('epsilon=1e-5, name="pre_mixer"', 'name="pre_mixer"')),
        Fault("exact_gelu", "stack.ff", Cause.ACTIVATION,
              Edit('name="expand")(x))', 'name="expand")(x), approximate=False)')),
        Fault("no_attention_scale", "stack.mixer", Cause.ATTENTION_SCALE, Edit(" * q.shape[-1] ** -0.5", "")),
        Fault("no_causal_mask", "stack.mixer", Cause.ATTENTION_MASK, Edit("jnp.tri(length, dtype=bool)", "True")),
        Fault("softmax_over_heads", "stack.mixer", None,
              Edit("nn.softmax(scores)", "nn.softmax(jnp.maximum(scores, -1e4), axis=1)")),
        Fault("positions_from_one", "", None, Edit("[: tokens.shape[1]]", "[1 : tokens.shape[1] + 1]")),
    ]  # fmt: skip


FRAMEWORK = LINEN
REFERENCE = Reference(
    hub="openai-community/gpt2",
    architecture="GPT2LMHeadModel",
    tiny={
        "vocab_size": 97,
        "n_positions": 24,
        "n_embd": 32,
        "n_head": 4,
        "n_layer": 3,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
    inputs=lambda config, rng: {"input_ids": token_ids(config, rng)},
)
