"""Whisper's encoder and decoder in torch: `Sequential` parts, a fused qkv in self-attention, and a tied head.

The reference has no key bias, so the fused projection has no bias and those of q and v stand alone.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, reordered, swapped, transposed
from benchmarks.ports.frameworks import TORCH
from benchmarks.ports.reference import Reference, token_ids


def attend(q, k, v, heads, causal=False):
    q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)


def feed_forward(width, hidden):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class SelfAttention(nn.Module):
    def __init__(self, width, heads, causal):
        super().__init__()
        self.heads = heads
        self.causal = causal
        self.ln = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.q_bias = nn.Parameter(torch.zeros(width))
        self.v_bias = nn.Parameter(torch.zeros(width))
        self.out = nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.ln(x)).chunk(3, dim=-1)
        return self.out(attend(q + self.q_bias, k, v + self.v_bias, self.heads, self.causal))


class CrossAttention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.ln = nn.LayerNorm(width)

    def forward(self, x, audio):
        k, v = self.key(audio), self.value(audio)
        return self.out(attend(self.query(self.ln(x)), k, v, self.heads))


class AudioBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attn = SelfAttention(config.d_model, config.encoder_attention_heads, causal=False)
        self.mlp = feed_forward(config.d_model, config.encoder_ffn_dim)

    def forward(self, x):
        x = x + self.attn(x)
        return x + self.mlp(x)


class TextBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.attn = SelfAttention(config.d_model, config.decoder_attention_heads, causal=True)
        self.cross = CrossAttention(config.d_model, config.decoder_attention_heads)
        self.mlp = feed_forward(config.d_model, config.decoder_ffn_dim)
        self.drop = nn.Dropout(0.1)

    def forward(self, x, audio):
        x = x + self.attn(x)
        x = x + self.cross(x, audio)
        return x + self.drop(self.mlp(x))


class Whisper(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.d_model
        self.text_embed = nn.Embedding(config.vocab_size, width)
        self.text_positions = nn.Parameter(torch.zeros(config.max_target_positions, width))
        self.text_blocks = nn.ModuleList(TextBlock(config) for _ in range(config.decoder_layers))
        self.text_ln = nn.LayerNorm(width)
        self.unembed = nn.Linear(width, config.vocab_size, bias=False)
        self.frontend = nn.Sequential(
            nn.Conv1d(config.num_mel_bins, width, 3, padding=1),
            nn.GELU(),
            nn.Conv1d(width, width, 3, stride=2, padding=1),
            nn.GELU(),
        )
        self.audio_positions = nn.Parameter(torch.zeros(config.max_source_positions, width))
        self.audio_blocks = nn.Sequential(*(AudioBlock(config) for _ in range(config.encoder_layers)))
        self.audio_ln = nn.LayerNorm(width)
        self.unembed.weight = self.text_embed.weight

    def forward(self, mel, tokens):
        audio = self.frontend(mel).transpose(1, 2) + self.audio_positions
        audio = self.audio_ln(self.audio_blocks(audio))
        x = self.text_embed(tokens) + self.text_positions[: tokens.shape[1]]
        for block in self.text_blocks:
            x = block(x, audio)
        return self.unembed(self.text_ln(x))


def create(config):
    return Whisper(config).eval()


@torch.no_grad()
def run(model, config, input_features, decoder_input_ids):
    return model(input_features, decoder_input_ids)


def map_weights(state, config):
    weights = {
        "text_embed.weight": state["model.decoder.embed_tokens.weight"],
        "unembed.weight": state["proj_out.weight"],
        "text_positions": state["model.decoder.embed_positions.weight"],
        "audio_positions": state["model.encoder.embed_positions.weight"],
    }

    def copy(ours, theirs):
        for leaf in ("weight", "bias"):
            if f"model.{theirs}.{leaf}" in state:
                weights[f"{ours}.{leaf}"] = state[f"model.{theirs}.{leaf}"]

    def copy_block(ours, theirs):
        attention = f"model.{theirs}.self_attn"
        weights[f"{ours}.attn.qkv.weight"] = np.concatenate([state[f"{attention}.{p}_proj.weight"] for p in "qkv"])
        weights[f"{ours}.attn.q_bias"] = state[f"{attention}.q_proj.bias"]
        weights[f"{ours}.attn.v_bias"] = state[f"{attention}.v_proj.bias"]
        copy(f"{ours}.attn.ln", f"{theirs}.self_attn_layer_norm")
        copy(f"{ours}.attn.out", f"{theirs}.self_attn.out_proj")
        copy(f"{ours}.mlp.0", f"{theirs}.final_layer_norm")
        copy(f"{ours}.mlp.1", f"{theirs}.fc1")
        copy(f"{ours}.mlp.3", f"{theirs}.fc2")

    copy("frontend.0", "encoder.conv1")
    copy("frontend.2", "encoder.conv2")
    copy("audio_ln", "encoder.layer_norm")
    copy("text_ln", "decoder.layer_norm")
    for i in range(config.encoder_layers):
        copy_block(f"audio_blocks.{i}", f"encoder.layers.{i}")
    for i in range(config.decoder_layers):
        copy_block(f"text_blocks.{i}", f"decoder.layers.{i}")
        copy(f"text_blocks.{i}.cross.ln", f"decoder.layers.{i}.encoder_attn_layer_norm")
        for ours, theirs in {"query": "q", "key": "k", "value": "v", "out": "out"}.items():
            copy(f"text_blocks.{i}.cross.{ours}", f"decoder.layers.{i}.encoder_attn.{theirs}_proj")
    return weights


def faults(config):
    last = f"text_blocks.{config.decoder_layers - 1}"
    return [
        Fault("conv_channels_transposed", "frontend.2", Cause.TRANSPOSED,
              changed("frontend.2.weight", lambda kernel: kernel.swapaxes(0, 1))),
        Fault("conv_flipped", "frontend.0", None, changed("frontend.0.weight", lambda kernel: kernel[..., ::-1])),
        Fault("q_and_k_swapped", "audio_blocks.1.attn.qkv", Cause.SWAPPED_PARTS,
              reordered("audio_blocks.1.attn.qkv.weight", [1, 0, 2])),
        Fault("biases_swapped", "text_blocks.0.attn", Cause.SWAPPED_WEIGHTS,
              swapped("text_blocks.0.attn.q_bias", "text_blocks.0.attn.v_bias")),
        Fault("encoder_and_decoder_norms_swapped", "audio_ln", Cause.SWAPPED_WEIGHTS, swapped("audio_ln", "text_ln")),
        Fault("cross_value_transposed", f"{last}.cross.value", Cause.TRANSPOSED,
              transposed(f"{last}.cross.value.weight")),
        Fault("cross_query_not_loaded", f"{last}.cross.query", Cause.NEVER_LOADED, never_loaded(f"{last}.cross.query")),
        Fault("dropout_on", "text_blocks.0.drop", Cause.DROPOUT, Edit(".eval()", "")),
        Fault("reflect_padding", "frontend.0", Cause.PADDING,
              Edit("width, 3, padding=1)", 'width, 3, padding=1, padding_mode="reflect")')),
        Fault("deep_tanh_gelu", f"{last}.mlp.2", Cause.ACTIVATION,
              Edit("self.text_ln =", 'self.text_blocks[-1].mlp[2] = nn.GELU("tanh")\n        self.text_ln =')),
        Fault("decoder_not_causal", "text_blocks.0.attn", Cause.ATTENTION_MASK, Edit("causal=True", "causal=False")),
        Fault("cross_attention_heads", "text_blocks.0.cross", None,
              Edit("k, v, self.heads))", "k, v, self.heads // 2))")),
    ]  # fmt: skip


def _speech_and_text(config, rng):
    mel = rng.standard_normal((1, config.num_mel_bins, 2 * config.max_source_positions), np.float32)
    return {"input_features": mel / 2, "decoder_input_ids": token_ids(config, rng)[:1]}


FRAMEWORK = TORCH
REFERENCE = Reference(
    hub="openai/whisper-tiny",
    architecture="WhisperForConditionalGeneration",
    tiny={
        "vocab_size": 97,
        "num_mel_bins": 10,
        "d_model": 32,
        "max_source_positions": 15,
        "max_target_positions": 20,
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 56 for side in ("encoder", "decoder")},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
    },
    inputs=_speech_and_text,
)
