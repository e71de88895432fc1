"""SmolLM2 in MLX: fused qkv with unequal parts, fused gate and up, interleaved RoPE, and a tied head."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, reordered, swapped, transposed
from benchmarks.ports.frameworks import MLX
from benchmarks.ports.reference import Reference, token_ids


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.heads = config.num_attention_heads
        self.kv_heads = config.num_key_value_heads
        self.head_dim = config.head_dim
        fused = (config.num_attention_heads + 2 * config.num_key_value_heads) * config.head_dim
        self.wqkv = nn.Linear(config.hidden_size, fused, bias=False)
        self.wo = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.rope = nn.RoPE(config.head_dim, traditional=True, base=config.rope_parameters["rope_theta"])

    def __call__(self, x):
        batch, length, _ = x.shape
        qkv = self.wqkv(x).reshape(batch, length, -1, self.head_dim).transpose(0, 2, 1, 3)
        q, k, v = mx.split(qkv, [self.heads, self.heads + self.kv_heads], axis=1)
        q, k = self.rope(q), self.rope(k)
        out = mx.fast.scaled_dot_product_attention(q, k, v, scale=self.head_dim**-0.5, mask="causal")
        return self.wo(out.transpose(0, 2, 1, 3).reshape(batch, length, -1))


class FeedForward(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.w_in = nn.Linear(config.hidden_size, 2 * config.intermediate_size, bias=False)
        self.w_out = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def __call__(self, x):
        gate, up = mx.split(self.w_in(x), 2, axis=-1)
        return self.w_out(nn.silu(gate) * up)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.attention = Attention(config)
        self.ffn_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)
        self.ffn = FeedForward(config)

    def __call__(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.ffn(self.ffn_norm(x))


class Llama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = [Block(config) for _ in range(config.num_hidden_layers)]
        self.final_norm = nn.RMSNorm(config.hidden_size, eps=config.rms_norm_eps)

    def __call__(self, tokens):
        x = self.tok_embeddings(tokens)
        for block in self.blocks:
            x = block(x)
        return self.tok_embeddings.as_linear(self.final_norm(x))


def create(config):
    return Llama(config).eval()


def run(model, config, input_ids):
    return model(input_ids)


def map_weights(state, config):
    def interleave(weight):
        """Transformers rotates feature i of a head with feature i + half; this port rotates neighbours."""
        halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
        return halves.swapaxes(1, 2).reshape(weight.shape)

    weights = {
        "tok_embeddings.weight": state["model.embed_tokens.weight"],
        "final_norm.weight": state["model.norm.weight"],
    }
    for i in range(config.num_hidden_layers):
        layer = f"model.layers.{i}"
        q, k, v, o = (state[f"{layer}.self_attn.{part}_proj.weight"] for part in "qkvo")
        gate, up, down = (state[f"{layer}.mlp.{part}_proj.weight"] for part in ("gate", "up", "down"))
        weights |= {
            f"blocks.{i}.attention_norm.weight": state[f"{layer}.input_layernorm.weight"],
            f"blocks.{i}.attention.wqkv.weight": np.concatenate([interleave(q), interleave(k), v]),
            f"blocks.{i}.attention.wo.weight": o,
            f"blocks.{i}.ffn_norm.weight": state[f"{layer}.post_attention_layernorm.weight"],
            f"blocks.{i}.ffn.w_in.weight": np.concatenate([gate, up]),
            f"blocks.{i}.ffn.w_out.weight": down,
        }
    return weights


def faults(config):
    first, last = "blocks.0", f"blocks.{config.num_hidden_layers - 1}"
    queries, keys = config.hidden_size, config.num_key_value_heads * config.head_dim

    def without_permutation(wqkv):
        qk, v = np.split(wqkv, [queries + keys])
        pairs = qk.reshape(-1, config.head_dim // 2, 2, config.hidden_size)
        return np.concatenate([pairs.swapaxes(1, 2).reshape(qk.shape), v])

    def as_qvk(wqkv):
        q, k, v = np.split(wqkv, [queries, queries + keys])
        return np.concatenate([q, v, k])

    return [
        Fault("rope_not_permuted", f"{first}.attention.wqkv", Cause.ROPE_PAIRING,
              changed(f"{first}.attention.wqkv.weight", without_permutation)),
        Fault("k_and_v_swapped", f"{last}.attention.wqkv", Cause.SWAPPED_PARTS,
              changed(f"{last}.attention.wqkv.weight", as_qvk)),
        Fault("gate_and_up_swapped", "blocks.1.ffn.w_in", Cause.SWAPPED_PARTS,
              reordered("blocks.1.ffn.w_in.weight", [1, 0])),
        Fault("output_transposed", f"{last}.attention.wo", Cause.TRANSPOSED,
              transposed(f"{last}.attention.wo.weight")),
        Fault("norms_swapped", "blocks.1.attention_norm", Cause.SWAPPED_WEIGHTS,
              swapped("blocks.1.attention_norm", "blocks.1.ffn_norm")),
        Fault("final_norm_not_loaded", "final_norm", Cause.NEVER_LOADED, never_loaded("final_norm")),
        Fault("gain_minus_one", f"{last}.ffn_norm", Cause.GAIN_OFFSET,
              changed(f"{last}.ffn_norm.weight", lambda gain: gain - 1)),
        Fault("rope_rotates_halves", f"{first}.attention.rope", Cause.ROPE_PAIRING,
              Edit("traditional=True", "traditional=False")),
        Fault("default_rope_base", f"{first}.attention.rope", Cause.ROPE_BASE,
              Edit(', base=config.rope_parameters["rope_theta"]', "")),
        Fault("deep_rope_base", f"{last}.attention.rope", Cause.ROPE_BASE,
              Edit("self.final_norm =", "self.blocks[-1].attention.rope.base = 5e5\n        self.final_norm =")),
        Fault("epsilon", f"{first}.attention_norm", Cause.EPSILON,
              Edit("eps=config.rms_norm_eps)\n        self.attention =", "eps=1e-6)\n        self.attention =")),
        Fault("not_causal", f"{first}.attention", Cause.ATTENTION_MASK, Edit(', mask="causal"', "")),
        Fault("gelu_for_silu", f"{first}.ffn", Cause.ACTIVATION, Edit("nn.silu(gate)", "nn.gelu(gate)")),
        Fault("residual_from_normed", first, None,
              Edit("return x + self.ffn(self.ffn_norm(x))", "x = self.ffn_norm(x)\n        return x + self.ffn(x)")),
    ]  # fmt: skip


FRAMEWORK = MLX
REFERENCE = Reference(
    hub="HuggingFaceTB/SmolLM2-135M-Instruct",
    architecture="LlamaForCausalLM",
    tiny={
        "vocab_size": 97,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e5},
        "tie_word_embeddings": True,
    },
    inputs=lambda config, rng: {"input_ids": token_ids(config, rng)},
)
