"""SAM3's vision encoder in MLX: convert, load into the live model, check against transformers, save.

python examples/sam3_mlx.py               # a small random model
python examples/sam3_mlx.py --released    # the released weights, which are gated: log in to the hub first
"""

import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import torch
import transformers
from transformers.models.sam3.modeling_sam3 import Sam3VisionModel

import weightport as wp

RELEASED, PREFIX = "hf://facebook/sam3", "detector_model.vision_encoder"


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (nn.Linear(*[config.hidden_size] * 2) for _ in range(4))
        self.heads, self.window = config.num_attention_heads, config.window_size

    def rotate(self, x, side):
        frequencies = 10000.0 ** (-4 * np.arange(x.shape[-1] // 4) / x.shape[-1]) * self.window / side
        rows, columns = np.divmod(np.arange(side * side), side)
        angles = mx.array(np.hstack([np.outer(columns, frequencies), np.outer(rows, frequencies)]))
        u, w = x[..., ::2], x[..., 1::2]
        return mx.stack([u * angles.cos() - w * angles.sin(), w * angles.cos() + u * angles.sin()], -1).flatten(-2)

    def __call__(self, x, side):
        batch, grid, _, width = x.shape
        tiles = x.reshape(batch, grid // side, side, grid // side, side, width).swapaxes(2, 3)
        q, k, v = (
            project(tiles).reshape(-1, side * side, self.heads, width // self.heads).swapaxes(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = mx.softmax(self.rotate(q, side) @ self.rotate(k, side).swapaxes(2, 3) / q.shape[-1] ** 0.5, -1) @ v
        return self.o_proj(mixed.swapaxes(1, 2).reshape(tiles.shape).swapaxes(2, 3).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, hidden = config.hidden_size, config.intermediate_size
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.attention = Attention(config)
        self.mlp = {"fc1": nn.Linear(width, hidden), "fc2": nn.Linear(hidden, width)}

    def __call__(self, x, side):
        x = x + self.attention(self.layer_norm1(x), side)
        return x + self.mlp["fc2"](nn.gelu(self.mlp["fc1"](self.layer_norm2(x))))


class Backbone(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.config, self.side = config, config.pretrain_image_size // patch
        self.embeddings = {
            "patch_embeddings": {"projection": nn.Conv2d(3, width, patch, patch, bias=False)},
            "position_embeddings": mx.zeros((1, self.side**2, width)),
        }
        self.layer_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.layers = [Block(config) for _ in range(config.num_hidden_layers)]

    def __call__(self, images):
        x = self.embeddings["patch_embeddings"]["projection"](images)
        grid, positions = x.shape[1], self.embeddings["position_embeddings"].reshape(self.side, self.side, -1)
        x = self.layer_norm(x + mx.tile(positions, (grid // self.side + 1,) * 2 + (1,))[:grid, :grid])
        for index, block in enumerate(self.layers):
            x = block(x, grid if index in self.config.global_attn_indexes else self.config.window_size)
        return x


class Level(nn.Module):
    def __init__(self, width, out, scale):
        super().__init__()
        self.scale_layers = [nn.MaxPool2d(2, 2)] if scale < 1 else []
        if scale >= 2:
            self.scale_layers += [nn.ConvTranspose2d(width, width // 2, 2, 2)]
        if scale == 4:
            self.scale_layers += [nn.GELU(), nn.ConvTranspose2d(width // 2, width // 4, 2, 2)]
        self.proj1, self.proj2 = nn.Conv2d(width // max(int(scale), 1), out, 1), nn.Conv2d(out, out, 3, padding=1)

    def __call__(self, x):
        return nn.Sequential(*self.scale_layers, self.proj1, self.proj2)(x)


class VisionEncoder(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.backbone_config.hidden_size
        self.backbone = Backbone(config.backbone_config)
        self.neck = {"fpn_layers": [Level(width, config.fpn_hidden_size, scale) for scale in config.scale_factors]}

    def __call__(self, images):
        x = self.backbone(images)
        return [level(x) for level in self.neck["fpn_layers"]]


def small_reference():
    backbone = transformers.Sam3ViTConfig(
        hidden_size=32,
        intermediate_size=44,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=12,
        pretrain_image_size=4,
        patch_size=2,
        window_size=3,
        global_attn_indexes=[1],
    )
    torch.manual_seed(0)
    reference = Sam3VisionModel(transformers.Sam3VisionConfig(backbone_config=backbone, fpn_hidden_size=12))
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return reference.eval()


def main(released=False):
    if released:
        source = wp.open(RELEASED).subtree(PREFIX)
        reference, _ = wp.load(source, into=Sam3VisionModel(transformers.Sam3VisionConfig()).eval())
    else:
        source = reference = small_reference()
    size = reference.config.backbone_config.image_size
    images = np.random.default_rng(0).standard_normal((1, 3, size, size), np.float32)
    with torch.no_grad():
        expected = reference(torch.tensor(images)).fpn_hidden_states

    with tempfile.TemporaryDirectory() as folder:
        wp.convert(source, Path(folder, "sam3.npz"), recipe="sam3-mlx")
        model, report = wp.load(Path(folder, "sam3.npz"), into=VisionEncoder(reference.config))
        print(f"{len(report.loaded)} loaded, {len(report.unused)} skipped, {len(report.missing)} missing")
        print("Saved:", wp.save(model, Path(folder, "tuned", "sam3.safetensors")))

    levels = model(mx.array(images.transpose(0, 2, 3, 1)))
    error = max(
        np.abs(np.array(a).transpose(0, 3, 1, 2) - b.numpy()).max() for a, b in zip(levels, expected, strict=True)
    )
    print(f"Largest difference from transformers' feature maps: {error:.1e}")
    return error


if __name__ == "__main__":
    sys.exit(0 if main("--released" in sys.argv) < 1e-3 else 1)
