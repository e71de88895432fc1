"""The Open Sleep Foundation model for burn: convert, and check the result with a NumPy model in burn's layouts.

python examples/osf_burn.py               # a small random model
python examples/osf_burn.py --released    # convert the released weights to osf.bpk
"""

import math
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import weightport as wp

RELEASED = "hf://yang-ai-lab/OSF-Base/osf_backbone.pth"
SMALL = {"width": 20, "depth": 2, "heads": 3, "dim_head": 8, "mlp": 28, "leads": 6, "length": 35, "patch": (2, 7)}


class Attention(nn.Module):
    def __init__(self, width, heads, dim_head, qkv_bias):
        super().__init__()
        self.heads, self.to_qkv = heads, nn.Linear(width, 3 * heads * dim_head, bias=qkv_bias)
        self.to_out = nn.Sequential(nn.Linear(heads * dim_head, width), nn.Dropout(0))

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.to_qkv(x).chunk(3, -1))
        return self.to_out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Osf(nn.Module):
    """The source: PyTorch, with upstream's names."""

    def __init__(self, width, depth, heads, dim_head, mlp, leads, length, patch, lead_wise=1, qkv_bias=True):
        super().__init__()
        self.lead_wise, self.depth, groups = lead_wise, depth, leads // patch[0] if lead_wise else 1
        if lead_wise:
            self.to_patch_embedding = nn.Conv2d(1, width, patch, patch, bias=False)
            self.lead_emb = nn.Embedding(groups, width)  # Upstream stores it, and never uses it.
        else:
            self.to_patch_embedding = nn.Conv1d(leads, width, patch[1], patch[1], bias=False)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width))
        self.pos_embedding = nn.Parameter(torch.empty(1, groups * length // patch[1] + 1, width))
        for i in range(depth):
            net = nn.Sequential(nn.Linear(width, mlp), nn.GELU(), nn.Dropout(0), nn.Linear(mlp, width))
            parts = {"attn": Attention(width, heads, dim_head, qkv_bias), "ff": nn.ModuleDict({"net": net})}
            block = {name: nn.ModuleDict({"norm": nn.LayerNorm(width), "fn": fn}) for name, fn in parts.items()}
            self.add_module(f"block{i}", nn.ModuleDict(block))
        self.norm = nn.LayerNorm(width)
        generator = torch.Generator().manual_seed(0)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3, generator=generator)

    def forward(self, signal):
        patches = self.to_patch_embedding(signal[:, None] if self.lead_wise else signal).flatten(2).mT
        x = torch.cat([self.cls_token.expand(len(signal), -1, -1), patches], 1) + self.pos_embedding
        for block in (getattr(self, f"block{i}") for i in range(self.depth)):
            x = x + block.attn.fn(block.attn.norm(x))
            x = x + block.ff.fn.net(block.ff.norm(x))
        return self.norm(x)


def run_port(checkpoint, signal, heads):
    """The target: what the burn model computes, on the paths of its fields."""
    p = checkpoint.arrays()

    def linear(path, x):
        return x @ p[f"{path}.weight"] + p.get(f"{path}.bias", 0)

    def norm(path, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * p[f"{path}.inner.gamma"] + p[f"{path}.inner.beta"]

    kernel = p["patch_embed.conv2d.weight"][:, 0] if "lead_emb.weight" in p else p["patch_embed.conv1d.weight"]
    batch, (width, rows, columns) = len(signal), kernel.shape
    tiles = signal.reshape(batch, signal.shape[1] // rows, rows, -1, columns)
    x = np.einsum("bgrtc,wrc->bgtw", tiles, kernel).reshape(batch, -1, width)
    x = np.concatenate([p["cls_token"].repeat(batch, 0), x], 1) + p["pos_embedding"]
    for block in (f"blocks.{i}" for i in range(sum(name.endswith("fc1.weight") for name in p))):
        qkv = linear(f"{block}.attn.to_qkv", norm(f"{block}.attn_norm", x))
        q, k, v = qkv.reshape(*x.shape[:2], 3, heads, -1).transpose(2, 0, 3, 1, 4)
        weights = np.exp(q @ k.mT / math.sqrt(q.shape[-1]))
        mixed = (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(*x.shape[:2], -1)
        x = x + linear(f"{block}.attn.to_out", mixed)
        hidden = linear(f"{block}.ff.fc1", norm(f"{block}.ff_norm", x))
        x = x + linear(f"{block}.ff.fc2", hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2)
    return norm("norm", x)


def save_as_released(model, path):
    torch.save({"state_dict": model.state_dict(), "metadata": {"lead_wise": model.lead_wise}}, path)


def difference(model, converted):
    signal = np.random.default_rng(0).standard_normal((2, SMALL["leads"], SMALL["length"]))
    with torch.no_grad(), wp.open(converted) as checkpoint:
        return np.abs(run_port(checkpoint, signal, SMALL["heads"]) - model(torch.tensor(signal).float()).numpy()).max()


def main():
    model = Osf(**SMALL)
    with tempfile.TemporaryDirectory() as folder:
        source, converted = Path(folder, "osf_backbone.pth"), Path(folder, "osf.bpk")
        save_as_released(model, source)
        print(wp.convert(source, converted, recipe="osf-burn"))
        error = difference(model, converted)
    print(f"Largest difference from PyTorch: {error:.1e}")
    return error


if __name__ == "__main__":
    if "--released" in sys.argv:
        print(wp.convert(RELEASED, "osf.bpk", recipe="osf-burn"))
    else:
        sys.exit(0 if main() < 1e-5 else 1)
