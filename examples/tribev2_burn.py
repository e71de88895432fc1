"""TRIBE v2 for burn: convert a Lightning file, and check the result with a NumPy model in burn's layouts.

python examples/tribev2_burn.py               # a small random model around x-transformers 1.27.20
python examples/tribev2_burn.py --released    # convert the released weights to tribev2.bpk
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import weightport as wp

RELEASED = "hf://facebook/tribev2/best.ckpt"
FEATURE_DIMS = {"text": (2, 7), "image": None, "audio": (2, 5), "video": (3, 3)}  # Not in alphabetical order.
WIDTH, HEADS, RANK, VERTICES, SUBJECTS, STEPS = 144, 2, 20, 11, 3, 6


class SubjectLayers(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weights = nn.Parameter(torch.empty(SUBJECTS + 1, inputs, outputs))
        self.bias = nn.Parameter(torch.empty(SUBJECTS + 1, outputs))

    def forward(self, x):
        return x @ self.weights[SUBJECTS] + self.bias[SUBJECTS]  # The extra row is the average subject.


class Tribe(nn.Module):
    """The source: PyTorch, with upstream's names and upstream's encoder."""

    def __init__(self, projector=nn.Linear, combiner=None, extras=False):
        from x_transformers import Encoder

        super().__init__()
        sizes = {name: math.prod(dims) for name, dims in FEATURE_DIMS.items() if dims}
        self.projectors = nn.ModuleDict({name: projector(size, WIDTH // len(sizes)) for name, size in sizes.items()})
        self.temporal_smoothing = nn.Conv1d(WIDTH, WIDTH, 9, padding=4, groups=WIDTH, bias=False) if extras else None
        self.combiner = combiner(WIDTH, WIDTH) if combiner else nn.Identity()
        self.time_pos_embed = nn.Parameter(torch.empty(1, 16, WIDTH))
        self.subject_embed = nn.Embedding(SUBJECTS, WIDTH) if extras else None
        options = {"use_scalenorm": True, "rotary_pos_emb": True, "scale_residual": True}
        self.encoder = Encoder(dim=WIDTH, depth=2, heads=HEADS, attn_dim_head=WIDTH // HEADS, **options)
        self.low_rank_head = nn.Linear(WIDTH, RANK, bias=False)
        self.predictor = SubjectLayers(RANK, VERTICES)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, 1.0 if name.endswith((".g", "scale")) else 0.0, 0.1, generator)

    def forward(self, features):
        x = torch.cat([project(features[name]) for name, project in self.projectors.items()], -1)
        if self.temporal_smoothing:
            x = self.temporal_smoothing(x.mT).mT
        x = self.combiner(x) + self.time_pos_embed[:, :STEPS]
        if self.subject_embed:
            x = x + self.subject_embed.weight[0]
        return self.predictor(self.low_rank_head(self.encoder(x))).mT


# The target: what the burn port computes, on the tree of its fields.


def linear(p, x):
    return x @ p["weight"] + p.get("bias", 0)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def scale_norm(p, x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True) * math.sqrt(x.shape[-1]) * p["g"]


def subject_layers(p, x):
    return (p["w_avg_t"] @ x.mT).mT + p["bias"][SUBJECTS]


def mlp(p, x):
    *hidden, last = (p["layers"][str(index)] for index in range(len(p["layers"])))
    for layer in hidden:
        x = linear(layer["linear"], x)
        if "ln_weight" in layer:
            x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
            x = x * layer["ln_weight"] + layer["ln_bias"]
        x = gelu(x)
    return linear(last["linear"], x)


def rotate(x):
    half = max(x.shape[-1] // 2, 32) // 2
    angles = np.outer(np.arange(x.shape[-2]), 10000.0 ** (-np.arange(half) / half))
    u, w, rest = np.split(x, [half, 2 * half], -1)
    return np.concatenate([u * np.cos(angles) - w * np.sin(angles), w * np.cos(angles) + u * np.sin(angles), rest], -1)


def attention(p, x):
    q, k, v = linear(p["to_qkv"], x).reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    weights = np.exp(rotate(q) @ rotate(k).mT / math.sqrt(q.shape[-1]))
    return linear(p["to_out"], (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape))


def encode(p, x):
    for i in map(str, range(len(p["attns"]))):
        x = attention(p["attns"][i], scale_norm(p["attn_norms"][i], x)) + x * p["attn_residuals"][i]["residual_scale"]
        hidden = gelu(linear(p["ffs"][i]["fc1"], scale_norm(p["ff_norms"][i], x)))
        x = linear(p["ffs"][i]["fc2"], hidden) + x * p["ff_residuals"][i]["residual_scale"]
    return scale_norm(p["final_norm"], x)


def run_port(p, features):
    """`features` is a list in the model's own order."""
    projected = []
    for position, x in enumerate(features):
        ((variant, projector),) = p["projectors"][str(position)].items()
        projected.append({"Mlp": mlp, "SubjectLayers": subject_layers}[variant](projector, x))
    x = np.concatenate(projected, -1)
    if "temporal_smoothing_kernel" in p:
        padded = np.pad(x, [(0, 0), (4, 4), (0, 0)])
        x = sum(padded[:, tap : tap + STEPS] * p["temporal_smoothing_kernel"][:, 0, tap] for tap in range(9))
    x = (mlp(p["combiner"], x) if "combiner" in p else x) + p["time_pos_embed"][:, :STEPS]
    x = x + p["subject_embed"][0] if "subject_embed" in p else x
    return subject_layers(p["predictor"], linear(p["low_rank_head"], encode(p["encoder"], x))).mT


def save_as_lightning(model, path):
    state = {f"model.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"state_dict": state, "model_build_args": {"feature_dims": FEATURE_DIMS}}, path)


def difference(model, converted):
    random = np.random.default_rng(0)
    features = {
        name: random.standard_normal((2, STEPS, math.prod(dims))) for name, dims in FEATURE_DIMS.items() if dims
    }
    with torch.no_grad(), wp.open(converted) as checkpoint:
        expected = model.eval()({name: torch.tensor(x).float() for name, x in features.items()})
        return np.abs(run_port(checkpoint.tree(), list(features.values())) - expected.numpy()).max()


def main():
    model = Tribe()
    with tempfile.TemporaryDirectory() as folder:
        source, converted = Path(folder, "best.ckpt"), Path(folder, "tribev2.bpk")
        save_as_lightning(model, source)
        print(wp.convert(source, converted, recipe="tribev2-burn"))
        error = difference(model, converted)
    print(f"Largest difference from PyTorch: {error:.1e}")
    return error


if __name__ == "__main__":
    if "--released" in sys.argv:
        print(wp.convert(RELEASED, "tribev2.bpk", recipe="tribev2-burn"))
    else:
        sys.exit(0 if main() < 1e-5 else 1)
