"""MiniLM in Equinox: layers stacked for `lax.scan`, and one projection with q, k and v interleaved per head."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, swapped
from benchmarks.ports.frameworks import EQUINOX
from benchmarks.ports.reference import Reference, padded_text


class Cell(eqx.Module):
    mix_in: eqx.nn.Linear
    mix_out: eqx.nn.Linear
    mix_norm: eqx.nn.LayerNorm
    net: eqx.nn.MLP
    net_norm: eqx.nn.LayerNorm
    heads: int = eqx.field(static=True)

    def __init__(self, config, key):
        keys, width = jax.random.split(key, 3), config.hidden_size
        self.heads = config.num_attention_heads
        self.mix_in = eqx.nn.Linear(width, 3 * width, key=keys[0])
        self.mix_out = eqx.nn.Linear(width, width, key=keys[1])
        self.mix_norm = eqx.nn.LayerNorm(width, eps=1e-12)
        self.net = eqx.nn.MLP(width, width, config.intermediate_size, 1, activation=exact_gelu, key=keys[2])
        self.net_norm = eqx.nn.LayerNorm(width, eps=1e-12)

    def __call__(self, x, keep):
        q, k, v = jnp.unstack(jax.vmap(self.mix_in)(x).reshape(len(x), self.heads, 3, -1), axis=2)
        scores = jnp.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
        mixed = jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores, where=keep), v).reshape(x.shape)
        x = jax.vmap(self.mix_norm)(x + jax.vmap(self.mix_out)(mixed))
        return jax.vmap(self.net_norm)(x + jax.vmap(self.net)(x))


def exact_gelu(x):
    return jax.nn.gelu(x, approximate=False)


class SentenceEncoder(eqx.Module):
    cells: Cell
    words: eqx.nn.Embedding
    places: eqx.nn.Embedding
    segments: eqx.nn.Embedding
    input_norm: eqx.nn.LayerNorm

    def __init__(self, config, key):
        keys, width = jax.random.split(key, 3 + config.num_hidden_layers), config.hidden_size
        self.cells = eqx.filter_vmap(lambda cell_key: Cell(config, cell_key))(keys[3:])
        self.words = eqx.nn.Embedding(config.vocab_size, width, key=keys[0])
        self.places = eqx.nn.Embedding(config.max_position_embeddings, width, key=keys[1])
        self.segments = eqx.nn.Embedding(config.type_vocab_size, width, key=keys[2])
        self.input_norm = eqx.nn.LayerNorm(width, eps=1e-12)

    def __call__(self, ids, keep):
        x = jax.vmap(self.words)(ids) + self.places.weight[: len(ids)] + self.segments(0)
        arrays, rest = eqx.partition(self.cells, eqx.is_array)

        def step(x, cell):
            return eqx.combine(cell, rest)(x, keep), None

        return jax.lax.scan(step, jax.vmap(self.input_norm)(x), arrays)[0]


def create(config):
    return SentenceEncoder(config, jax.random.key(0))


@eqx.filter_jit
def encode(model, ids, keep):
    return jax.vmap(model)(ids, keep)


def run(model, config, input_ids, attention_mask):
    return encode(model, input_ids, attention_mask == 1)


def map_weights(state, config):
    def stacked(name):
        return np.stack([state[f"encoder.layer.{i}.{name}"] for i in range(config.num_hidden_layers)])

    def interleaved(leaf):
        parts = [stacked(f"attention.self.{part}.{leaf}") for part in ("query", "key", "value")]
        depth, width, *rest = parts[0].shape
        per_head = [part.reshape(depth, config.num_attention_heads, -1, *rest) for part in parts]
        return np.concatenate(per_head, axis=2).reshape(depth, 3 * width, *rest)

    weights = {
        "words.weight": state["embeddings.word_embeddings.weight"],
        "places.weight": state["embeddings.position_embeddings.weight"],
        "segments.weight": state["embeddings.token_type_embeddings.weight"],
    }
    for leaf in ("weight", "bias"):
        weights |= {
            f"input_norm.{leaf}": state[f"embeddings.LayerNorm.{leaf}"],
            f"cells.mix_in.{leaf}": interleaved(leaf),
            f"cells.mix_out.{leaf}": stacked(f"attention.output.dense.{leaf}"),
            f"cells.mix_norm.{leaf}": stacked(f"attention.output.LayerNorm.{leaf}"),
            f"cells.net.layers.0.{leaf}": stacked(f"intermediate.dense.{leaf}"),
            f"cells.net.layers.1.{leaf}": stacked(f"output.dense.{leaf}"),
            f"cells.net_norm.{leaf}": stacked(f"output.LayerNorm.{leaf}"),
        }
    return weights


def faults(config):
    def not_interleaved(weight):
        per_head = weight.reshape(len(weight), config.num_attention_heads, 3, -1)
        return per_head.swapaxes(1, 2).reshape(weight.shape)

    def layers_reversed(weights):
        return {name: weight[::-1] for name, weight in weights.items() if name.startswith("cells.")}

    return [
        Fault("not_interleaved", "cells.mix_in", Cause.RESHAPED, changed("cells.mix_in.weight", not_interleaved)),
        Fault("layers_reversed", "cells.mix_in", Cause.SWAPPED_LAYERS, layers_reversed),
        Fault("norms_swapped", "cells.mix_norm", Cause.SWAPPED_WEIGHTS, swapped("cells.mix_norm", "cells.net_norm")),
        Fault("segments_not_loaded", "segments", Cause.NEVER_LOADED, never_loaded("segments")),
        Fault("default_epsilon", "input_norm", Cause.EPSILON,
              Edit("input_norm = eqx.nn.LayerNorm(width, eps=1e-12)", "input_norm = eqx.nn.LayerNorm(width)")),
        Fault("scaled_by_width", "cells", Cause.ATTENTION_SCALE, Edit("q.shape[-1] ** 0.5", "x.shape[-1] ** 0.5")),
        Fault("padding_not_masked", "cells", Cause.ATTENTION_MASK, Edit(", where=keep", "")),
        Fault("default_relu", "cells.net", Cause.ACTIVATION, Edit("activation=exact_gelu, ", "")),
    ]  # fmt: skip


FRAMEWORK = EQUINOX
REFERENCE = Reference(
    hub="sentence-transformers/all-MiniLM-L6-v2",
    architecture="BertModel",
    tiny={
        "vocab_size": 97,
        "max_position_embeddings": 24,
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
    },
    inputs=padded_text,
    output="last_hidden_state",
)
