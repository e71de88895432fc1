"""BART from torch's own transformer layers: sequence first, packed projections, and one embedding for both sides."""

import numpy as np
import torch
from torch import nn

from benchmarks.ports.faults import Cause, Edit, Fault, never_loaded, reordered, swapped, transposed
from benchmarks.ports.frameworks import TORCH
from benchmarks.ports.reference import Reference, padded_text, token_ids


class Positioned(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table = nn.Embedding(config.max_position_embeddings + 2, config.d_model)
        self.norm = nn.LayerNorm(config.d_model)

    def forward(self, x):
        return self.norm(x + self.table(torch.arange(len(x))[:, None] + 2))


class Seq2Seq(nn.Module):
    def __init__(self, config):
        super().__init__()
        sizes = config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim
        reading = nn.TransformerEncoderLayer(*sizes, activation="gelu")
        writing = nn.TransformerDecoderLayer(*sizes, activation="gelu")
        self.writer = nn.TransformerDecoder(writing, config.decoder_layers)
        self.reader = nn.TransformerEncoder(reading, config.encoder_layers, enable_nested_tensor=False)
        self.tgt_in = Positioned(config)
        self.src_in = Positioned(config)
        self.vocab = nn.Embedding(config.vocab_size, config.d_model)

    def forward(self, src, tgt, padding):
        future = torch.ones(len(tgt), len(tgt), dtype=torch.bool).triu(1)
        memory = self.reader(self.src_in(self.vocab(src)), src_key_padding_mask=padding)
        return self.writer(self.tgt_in(self.vocab(tgt)), memory, tgt_mask=future, memory_key_padding_mask=padding)


def create(config):
    return Seq2Seq(config).eval()


@torch.inference_mode()
def run(model, config, input_ids, attention_mask, decoder_input_ids):
    return model(input_ids.T, decoder_input_ids.T, attention_mask == 0).transpose(0, 1)


def map_weights(state, config):
    weights = {"vocab.weight": state["shared.weight"]}

    def copy(ours, theirs):
        weights.update({f"{ours}.{leaf}": state[f"{theirs}.{leaf}"] for leaf in ("weight", "bias")})

    def pack(ours, theirs):
        copy(f"{ours}.out_proj", f"{theirs}.out_proj")
        for leaf in ("weight", "bias"):
            weights[f"{ours}.in_proj_{leaf}"] = np.concatenate([state[f"{theirs}.{p}_proj.{leaf}"] for p in "qkv"])

    for entry, stack, side in [("src_in", "reader", "encoder"), ("tgt_in", "writer", "decoder")]:
        weights[f"{entry}.table.weight"] = state[f"{side}.embed_positions.weight"]
        copy(f"{entry}.norm", f"{side}.layernorm_embedding")
        norms = ["self_attn", "final"] if side == "encoder" else ["self_attn", "encoder_attn", "final"]
        for i in range(getattr(config, f"{side}_layers")):
            ours, theirs = f"{stack}.layers.{i}", f"{side}.layers.{i}"
            pack(f"{ours}.self_attn", f"{theirs}.self_attn")
            if side == "decoder":
                pack(f"{ours}.multihead_attn", f"{theirs}.encoder_attn")
            copy(f"{ours}.linear1", f"{theirs}.fc1")
            copy(f"{ours}.linear2", f"{theirs}.fc2")
            for j, norm in enumerate(norms, 1):
                copy(f"{ours}.norm{j}", f"{theirs}.{norm}_layer_norm")
    return weights


def faults(config):
    last = f"writer.layers.{config.decoder_layers - 1}"
    return [
        Fault("packed_as_qvk", "reader.layers.1.self_attn", Cause.SWAPPED_PARTS,
              reordered("reader.layers.1.self_attn.in_proj_weight", [0, 2, 1])),
        Fault("output_transposed", f"{last}.multihead_attn.out_proj", Cause.TRANSPOSED,
              transposed(f"{last}.multihead_attn.out_proj.weight")),
        Fault("position_tables_swapped", "src_in.table", Cause.SWAPPED_WEIGHTS,
              swapped("src_in.table", "tgt_in.table")),
        Fault("packed_bias_not_loaded", f"{last}.self_attn", Cause.NEVER_LOADED,
              never_loaded(f"{last}.self_attn.in_proj_bias")),
        Fault("dropout_on", "reader.layers.0.self_attn", Cause.DROPOUT, Edit(".eval()", "")),
        Fault("default_relu", "writer.layers.0", Cause.ACTIVATION,
              Edit('DecoderLayer(*sizes, activation="gelu")', "DecoderLayer(*sizes)")),
        Fault("memory_not_masked", "writer.layers.0.multihead_attn", Cause.ATTENTION_MASK,
              Edit(", memory_key_padding_mask=padding", "")),
        Fault("positions_not_offset", "src_in", None, Edit("[:, None] + 2", "[:, None]")),
    ]  # fmt: skip


FRAMEWORK = TORCH
REFERENCE = Reference(
    hub="facebook/bart-base",
    architecture="BartModel",
    tiny={
        "vocab_size": 97,
        "max_position_embeddings": 24,
        "d_model": 32,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 56 for side in ("encoder", "decoder")},
    },
    inputs=lambda config, rng: padded_text(config, rng) | {"decoder_input_ids": token_ids(config, rng, 7)},
    output="last_hidden_state",
)
