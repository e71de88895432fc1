"""FLAN-T5's encoder in MLX: bare [in, out] matrices beside [out, in] layers, and up fused before gate."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, reordered, rounded, swapped
from benchmarks.ports.frameworks import MLX
from benchmarks.ports.reference import Reference, token_ids


class OffsetBias(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.per_side = config.relative_attention_num_buckets // 2
        self.reach = config.relative_attention_max_distance
        self.lookup = nn.Embedding(config.relative_attention_num_buckets, config.num_heads)

    def __call__(self, length):
        offset = mx.arange(length)[None] - mx.arange(length)[:, None]
        exact = self.per_side // 2
        edges = np.ceil(np.geomspace(exact, self.reach, self.per_side - exact + 1)[1:-1] - 1e-6)
        starts = mx.array([*range(1, exact + 1), *edges.astype(int).tolist()])
        bucket = (mx.abs(offset)[..., None] >= starts).sum(-1) + self.per_side * (offset > 0)
        return self.lookup(bucket).transpose(2, 0, 1)


class Mixer(nn.Module):
    def __init__(self, config):
        super().__init__()
        inner = config.num_heads * config.d_kv
        self.heads = config.num_heads
        self.w_q = 0.02 * mx.random.normal((config.d_model, inner))
        self.w_kv = 0.02 * mx.random.normal((config.d_model, 2 * inner))
        self.dense = nn.Linear(inner, config.d_model, bias=False)

    def __call__(self, x, offsets):
        parts = x @ self.w_q, *mx.split(x @ self.w_kv, 2, axis=-1)
        q, k, v = (mx.unflatten(part, -1, (self.heads, -1)).swapaxes(1, 2) for part in parts)
        mixed = mx.softmax(q @ k.swapaxes(2, 3) + offsets, axis=-1, precise=True) @ v
        return self.dense(mixed.swapaxes(1, 2).flatten(2))


class Geglu(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.both = nn.Linear(config.d_model, 2 * config.d_ff, bias=False)
        self.back = nn.Linear(config.d_ff, config.d_model, bias=False)

    def __call__(self, x):
        value, gate = mx.split(self.both(x), 2, axis=-1)
        return self.back(value * nn.gelu_approx(gate))


class TextEncoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        depth = config.num_layers
        self.norms = [nn.RMSNorm(config.d_model, eps=1e-6) for _ in range(2 * depth + 1)]
        self.mixers = [Mixer(config) for _ in range(depth)]
        self.gates = [Geglu(config) for _ in range(depth)]
        self.offsets = OffsetBias(config)
        self.wte = nn.Embedding(config.vocab_size, config.d_model)

    def __call__(self, ids):
        x, offsets = self.wte(ids), self.offsets(ids.shape[1])
        for i, (mixer, gate) in enumerate(zip(self.mixers, self.gates, strict=True)):
            x = x + mixer(self.norms[2 * i](x), offsets)
            x = x + gate(self.norms[2 * i + 1](x))
        return self.norms[-1](x)


def create(config):
    return TextEncoder(config).eval()


def run(model, config, input_ids):
    return model(input_ids)


def map_weights(state, config):
    weights = {
        "wte.weight": state["shared.weight"],
        "offsets.lookup.weight": state["encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"],
        f"norms.{2 * config.num_layers}.weight": state["encoder.final_layer_norm.weight"],
    }
    for i in range(config.num_layers):
        layer = f"encoder.block.{i}.layer"
        q, k, v, o = (state[f"{layer}.0.SelfAttention.{part}.weight"] for part in "qkvo")
        gate, value, back = (state[f"{layer}.1.DenseReluDense.{part}.weight"] for part in ("wi_0", "wi_1", "wo"))
        weights |= {
            f"norms.{2 * i}.weight": state[f"{layer}.0.layer_norm.weight"],
            f"norms.{2 * i + 1}.weight": state[f"{layer}.1.layer_norm.weight"],
            f"mixers.{i}.w_q": q.T,
            f"mixers.{i}.w_kv": np.concatenate([k, v]).T,
            f"mixers.{i}.dense.weight": o,
            f"gates.{i}.both.weight": np.concatenate([value, gate]),
            f"gates.{i}.back.weight": back,
        }
    return weights


def faults(config):
    last = config.num_layers - 1
    return [
        Fault("gate_first", "gates.0.both", Cause.SWAPPED_PARTS, reordered("gates.0.both.weight", [1, 0])),
        Fault("value_first", f"mixers.{last}", Cause.SWAPPED_PARTS, reordered(f"mixers.{last}.w_kv", [1, 0], axis=1)),
        Fault("query_reshaped", "mixers.1", Cause.RESHAPED, changed("mixers.1.w_q", lambda w: w.T.reshape(w.shape))),
        Fault("feed_forwards_swapped", "gates.1.both", Cause.SWAPPED_LAYERS, swapped("gates.1", "gates.2")),
        Fault("offsets_not_loaded", "offsets.lookup", Cause.NEVER_LOADED, never_loaded("offsets")),
        Fault("weight_through_float16", "gates.1.back", Cause.PRECISION, rounded("gates.1.back.weight", np.float16)),
        Fault("exact_gelu", "gates.0", Cause.ACTIVATION, Edit("nn.gelu_approx", "nn.gelu")),
        Fault("offsets_mirrored", "offsets", None, Edit("(offset > 0)", "(offset < 0)")),
    ]  # fmt: skip


FRAMEWORK = MLX
REFERENCE = Reference(
    hub="google/flan-t5-small",
    architecture="T5EncoderModel",
    tiny={
        "vocab_size": 97,
        "d_model": 40,
        "d_kv": 8,
        "d_ff": 56,
        "num_layers": 3,
        "num_heads": 3,
        "relative_attention_num_buckets": 12,
        "feed_forward_proj": "gated-gelu",
    },
    inputs=lambda config, rng: {"input_ids": token_ids(config, rng, 17)},
    output="last_hidden_state",
)
