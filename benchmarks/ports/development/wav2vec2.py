"""wav2vec 2.0 in MLX: channels-last convolutions, one of them grouped with its weight norm folded in."""

import mlx.nn as nn
import numpy as np

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, rounded, swapped, transposed
from benchmarks.ports.frameworks import MLX
from benchmarks.ports.reference import Reference


class Frontend(nn.Module):
    def __init__(self, config):
        super().__init__()
        widths = config.conv_dim
        shapes = zip([1, *widths[:-1]], widths, config.conv_kernel, config.conv_stride, strict=True)
        self.convs = [nn.Conv1d(*shape, bias=False) for shape in shapes]
        self.instance_norm = nn.InstanceNorm(widths[0], affine=True)
        self.channel_norm = nn.LayerNorm(widths[-1])
        self.project = nn.Linear(widths[-1], config.hidden_size)

    def __call__(self, audio):
        x = nn.gelu(self.instance_norm(self.convs[0](audio[..., None])))
        for conv in self.convs[1:]:
            x = nn.gelu(conv(x))
        return self.project(self.channel_norm(x))


class ConvPositions(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, size = config.hidden_size, config.num_conv_pos_embeddings
        self.conv = nn.Conv1d(width, width, size, padding=size // 2, groups=config.num_conv_pos_embedding_groups)
        self.norm = nn.LayerNorm(width)

    def __call__(self, x):
        # A kernel of even size gives one frame too many.
        return self.norm(x + nn.gelu(self.conv(x)[:, :-1]))


class EncoderLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.mha = nn.MultiHeadAttention(config.hidden_size, config.num_attention_heads, bias=True)
        self.linear1 = nn.Linear(config.hidden_size, config.intermediate_size)
        self.act = nn.GELU()
        self.linear2 = nn.Linear(config.intermediate_size, config.hidden_size)
        self.ln1 = nn.LayerNorm(config.hidden_size)
        self.ln2 = nn.LayerNorm(config.hidden_size)

    def __call__(self, x):
        x = self.ln1(x + self.mha(x, x, x))
        return self.ln2(x + self.linear2(self.act(self.linear1(x))))


class Recognizer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.frontend = Frontend(config)
        self.positions = ConvPositions(config)
        self.transformer = nn.Sequential(*(EncoderLayer(config) for _ in range(config.num_hidden_layers)))
        self.dropout = nn.Dropout(0.1)
        self.ctc = nn.Linear(config.hidden_size, config.vocab_size)

    def __call__(self, audio):
        return self.ctc(self.dropout(self.transformer(self.positions(self.frontend(audio)))))


def create(config):
    return Recognizer(config).eval()


def run(model, config, input_values):
    return model(input_values)


def map_weights(state, config):
    modules = {
        "frontend.instance_norm": "wav2vec2.feature_extractor.conv_layers.0.layer_norm",
        "frontend.channel_norm": "wav2vec2.feature_projection.layer_norm",
        "frontend.project": "wav2vec2.feature_projection.projection",
        "positions.norm": "wav2vec2.encoder.layer_norm",
        "ctc": "lm_head",
    }
    for i in range(config.num_hidden_layers):
        ours, theirs = f"transformer.layers.{i}", f"wav2vec2.encoder.layers.{i}"
        modules |= {
            f"{ours}.mha.query_proj": f"{theirs}.attention.q_proj",
            f"{ours}.mha.key_proj": f"{theirs}.attention.k_proj",
            f"{ours}.mha.value_proj": f"{theirs}.attention.v_proj",
            f"{ours}.mha.out_proj": f"{theirs}.attention.out_proj",
            f"{ours}.linear1": f"{theirs}.feed_forward.intermediate_dense",
            f"{ours}.linear2": f"{theirs}.feed_forward.output_dense",
            f"{ours}.ln1": f"{theirs}.layer_norm",
            f"{ours}.ln2": f"{theirs}.final_layer_norm",
        }
    weights = {
        f"{ours}.{leaf}": state[f"{theirs}.{leaf}"] for ours, theirs in modules.items() for leaf in ("weight", "bias")
    }
    for i in range(len(config.conv_dim)):
        kernel = state[f"wav2vec2.feature_extractor.conv_layers.{i}.conv.weight"]
        weights[f"frontend.convs.{i}.weight"] = kernel.swapaxes(1, 2)

    conv = "wav2vec2.encoder.pos_conv_embed.conv"
    length, direction = (state[f"{conv}.parametrizations.weight.original{i}"].astype(np.float64) for i in (0, 1))
    kernel = length * direction / np.sqrt(np.sum(direction**2, axis=(0, 1), keepdims=True))
    return weights | {"positions.conv.weight": kernel.swapaxes(1, 2), "positions.conv.bias": state[f"{conv}.bias"]}


def faults(config):
    first, last = "transformer.layers.0", f"transformer.layers.{config.num_hidden_layers - 1}"

    def without_length(kernel):
        return kernel / np.linalg.norm(kernel.astype(np.float32), axis=(0, 2), keepdims=True)

    return [
        Fault("kernel_reshaped", "frontend.convs.1", Cause.RESHAPED,
              changed("frontend.convs.1.weight", lambda kernel: kernel.swapaxes(1, 2).reshape(kernel.shape))),
        Fault("weight_norm_length_lost", "positions.conv", None, changed("positions.conv.weight", without_length)),
        Fault("gain_and_bias_swapped", "positions.norm", Cause.SWAPPED_WEIGHTS,
              swapped("positions.norm.weight", "positions.norm.bias")),
        Fault("layers_swapped", f"{first}.mha.query_proj", Cause.SWAPPED_LAYERS,
              swapped(first, "transformer.layers.1")),
        Fault("key_transposed", f"{last}.mha.key_proj", Cause.TRANSPOSED, transposed(f"{last}.mha.key_proj.weight")),
        Fault("head_through_bfloat16", "ctc", Cause.PRECISION, rounded("ctc.weight")),
        Fault("instance_norm_not_loaded", "frontend.instance_norm", Cause.NEVER_LOADED,
              never_loaded("frontend.instance_norm")),
        Fault("fast_gelu", f"{first}.act", Cause.ACTIVATION, Edit("nn.GELU()", 'nn.GELU("fast")')),
        Fault("dropout_before_head", "dropout", Cause.DROPOUT, Edit(".eval()", "")),
        Fault("deep_epsilon", f"{last}.ln2", Cause.EPSILON,
              Edit("self.dropout =", "self.transformer.layers[-1].ln2.eps = 1e-3\n        self.dropout =")),
        Fault("padding_trimmed_at_start", "positions", Cause.PADDING, Edit("[:, :-1]", "[:, 1:]")),
        Fault("norm_before_attention", first, None,
              Edit("x = self.ln1(x + self.mha(x, x, x))", "x = x + self.mha(*[self.ln1(x)] * 3)")),
    ]  # fmt: skip


def _waveform(config, rng):
    return {"input_values": rng.standard_normal((1, 20 * config.inputs_to_logits_ratio), np.float32)}


FRAMEWORK = MLX
REFERENCE = Reference(
    hub="facebook/wav2vec2-base-960h",
    architecture="Wav2Vec2ForCTC",
    tiny={
        "vocab_size": 13,
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "conv_dim": [12, 12, 12],
        "conv_kernel": [10, 3, 3],
        "conv_stride": [5, 2, 2],
        "num_conv_pos_embeddings": 6,
        "num_conv_pos_embedding_groups": 4,
    },
    inputs=_waveform,
)
