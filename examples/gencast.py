"""GenCast from DeepMind's npz to a Haiku tree with its configs, and on to PyTorch.

python examples/gencast.py               # a small random model with GenCast's module names
python examples/gencast.py --released    # convert the released Mini model to gencast.safetensors (needs gcsfs)
"""

import sys
import tempfile
from pathlib import Path

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import nn

import weightport as wp

RELEASED = "gs://dm_graphcast/gencast/params/GenCast 1p0deg Mini <2019.npz"
FEATURES, WIDTH, HIDDEN, HEADS, BLOCKS, OUTPUTS, NODES = 7, 12, 20, 2, 2, 5, 9
ANGLES = 2 * np.pi * np.arange(1, 33, dtype=np.float32) / 16
GRID, MESH = "grid2mesh_gnn/~_networks_builder", "mesh2grid_gnn/~_networks_builder"
TRANSFORMER = "mesh_transformer/~/transformer"


def haiku_forward(nodes, noise):
    """The source: a node encoder, the mesh transformer and a decoder, under the names that GenCast gives them."""

    def linear(name, size, x, **options):
        return hk.Linear(size, name=hk.force_name(name), **options)(x)

    def mlp(name, sizes, activation, x):
        return linear(f"{name}/~/linear_1", sizes[1], activation(linear(f"{name}/~/linear_0", sizes[0], x)))

    def conditioned(name, x):
        scale, offset = jnp.split(linear(f"{name}/linear", 2 * WIDTH, condition), 2, -1)
        return jax.nn.standardize(x, epsilon=1e-5) * (1 + scale) + offset

    angles = ANGLES * jnp.log(noise)
    condition = mlp("fourier_features_mlp/~/mlp", (32, 16), jax.nn.gelu, jnp.hstack([jnp.cos(angles), jnp.sin(angles)]))
    x = mlp(f"{GRID}/encoder_nodes_mesh_nodes_mlp", (WIDTH, WIDTH), jax.nn.swish, nodes)
    x = conditioned(f"{GRID}/encoder_nodes_mesh_nodes_norm_conditioning", x)
    for name in (f"block_{i:02}" for i in range(BLOCKS)):
        block = f"{TRANSFORMER}/{name}"
        normed = conditioned(f"{block}/{name}_norm_conditioning", x)
        q, k, v = (
            linear(f"{block}/mha_proj_{n}", WIDTH, normed, with_bias=False).reshape(NODES, HEADS, -1) for n in "qkv"
        )
        x += linear(f"{block}/mha_final", WIDTH, jax.nn.dot_product_attention(q, k, v).reshape(x.shape))
        hidden = linear(f"{block}/ffw_up", HIDDEN, conditioned(f"{block}/{name}_norm_conditioning_1", x))
        x += linear(f"{block}/ffw_down", WIDTH, jax.nn.gelu(hidden))
    x = conditioned(f"{TRANSFORMER}/transformer_final_norm_conditioning", x)
    return mlp(f"{MESH}/decoder_nodes_grid_nodes_mlp", (WIDTH, OUTPUTS), jax.nn.swish, x)


class Conditioning(nn.Linear):
    def __init__(self):
        super().__init__(16, 2 * WIDTH)

    def forward(self, x, condition):
        scale, offset = super().forward(condition).chunk(2)
        return nn.functional.layer_norm(x, [WIDTH]) * (1 + scale) + offset


class Mlp(nn.ModuleList):
    def __init__(self, inputs, hidden, outputs):
        super().__init__([nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)])

    def forward(self, x, activation):
        return self[1](activation(self[0](x)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mha_norm_conditioning, self.ffw_norm_conditioning = Conditioning(), Conditioning()
        self.mha_proj_q, self.mha_proj_k, self.mha_proj_v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.mha_final = nn.Linear(WIDTH, WIDTH)
        self.ffw_up, self.ffw_down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x, condition):
        normed, projections = (
            self.mha_norm_conditioning(x, condition),
            (self.mha_proj_q, self.mha_proj_k, self.mha_proj_v),
        )
        q, k, v = (project(normed).unflatten(1, (HEADS, -1)).transpose(0, 1) for project in projections)
        x = x + self.mha_final(nn.functional.scaled_dot_product_attention(q, k, v).transpose(0, 1).flatten(1))
        return x + self.ffw_down(nn.GELU("tanh")(self.ffw_up(self.ffw_norm_conditioning(x, condition))))


class Denoiser(nn.Module):
    """The target."""

    def __init__(self):
        super().__init__()
        self.fourier_features_mlp = Mlp(64, 32, 16)
        encoder = nn.ModuleDict({"mlp": Mlp(FEATURES, WIDTH, WIDTH), "norm_conditioning": Conditioning()})
        self.grid2mesh_gnn = nn.ModuleDict({"encoder_nodes_mesh_nodes": encoder})
        blocks = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.mesh_transformer = nn.ModuleDict({"blocks": blocks, "final_norm_conditioning": Conditioning()})
        decoder = nn.ModuleDict({"mlp": Mlp(WIDTH, WIDTH, OUTPUTS)})
        self.mesh2grid_gnn = nn.ModuleDict({"decoder_nodes_grid_nodes": decoder})

    def forward(self, nodes, noise):
        angles = torch.tensor(ANGLES) * noise.log()
        condition = self.fourier_features_mlp(torch.cat([angles.cos(), angles.sin()]), nn.GELU("tanh"))
        encoder = self.grid2mesh_gnn.encoder_nodes_mesh_nodes
        x = encoder.norm_conditioning(encoder.mlp(nodes, nn.SiLU()), condition)
        for block in self.mesh_transformer.blocks:
            x = block(x, condition)
        x = self.mesh_transformer.final_norm_conditioning(x, condition)
        return self.mesh2grid_gnn.decoder_nodes_grid_nodes.mlp(x, nn.SiLU())


def save_as_deepmind(params, path):
    arrays = {f"params:{module}:{leaf}": value for module, leaves in params.items() for leaf, value in leaves.items()}
    configs = {
        "description": "A small stand-in.",
        "task_config:input_variables:0": "2m_temperature",
        "task_config:input_variables:1": "geopotential",
        **{f"task_config:pressure_levels:{i}": 50 * (i + 1) for i in range(13)},
        "denoiser_architecture_config:sparse_transformer_config:num_heads": HEADS,
        "sampler_config:churn_max_noise_level": np.inf,
    }
    np.savez(path, **arrays, **configs)


def main():
    random = np.random.default_rng(0)
    nodes, noise = random.standard_normal((NODES, FEATURES), np.float32), np.float32(1.5)
    model = hk.without_apply_rng(hk.transform(haiku_forward))
    shapes = jax.eval_shape(model.init, jax.random.key(0), nodes, noise)
    params = jax.tree.map(lambda leaf: 0.2 * random.standard_normal(leaf.shape, np.float32), shapes)

    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "gencast.npz")
        save_as_deepmind(params, source)
        with wp.Recipe.open("gencast").plan(source).checkpoint as checkpoint:
            tree = checkpoint.tree()
        print("Inputs:", tree["task_config"]["input_variables"])
        ported, report = wp.load(source, into=Denoiser(), recipe=["gencast", "gencast-torch"])
        print(report)

    expected = jax.jit(model.apply)(tree["params"], nodes, noise)
    error = np.abs(ported(torch.tensor(nodes), torch.tensor(noise)).detach().numpy() - expected).max()
    print(f"Largest difference between Haiku and PyTorch: {error:.1e}")
    return error


if __name__ == "__main__":
    if "--released" in sys.argv:
        print(wp.convert(RELEASED, "gencast.safetensors", recipe=["gencast", "gencast-torch"]))
    else:
        sys.exit(0 if main() < 1e-5 else 1)
