"""ViT in Equinox: one image at a time under `vmap` and `jit`, with the library's own attention layer."""

import equinox as eqx
import jax
import jax.numpy as jnp

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, rounded, swapped, transposed
from benchmarks.ports.frameworks import EQUINOX
from benchmarks.ports.reference import Reference, images


class PatchEmbed(eqx.Module):
    proj: eqx.nn.Conv2d

    def __init__(self, config, key):
        self.proj = eqx.nn.Conv2d(3, config.hidden_size, config.patch_size, stride=config.patch_size, key=key)

    def __call__(self, image):
        patches = self.proj(image)
        return patches.reshape(len(patches), -1).T


class Mlp(eqx.Module):
    up: eqx.nn.Linear
    down: eqx.nn.Linear
    drop: eqx.nn.Dropout

    def __init__(self, config, key):
        up_key, down_key = jax.random.split(key)
        self.up = eqx.nn.Linear(config.hidden_size, config.intermediate_size, key=up_key)
        self.down = eqx.nn.Linear(config.intermediate_size, config.hidden_size, key=down_key)
        self.drop = eqx.nn.Dropout(0.1)

    def __call__(self, x, key):
        return self.drop(self.down(jax.nn.gelu(self.up(x), approximate=False)), key=key)


class Block(eqx.Module):
    attn: eqx.nn.MultiheadAttention
    mlp: Mlp
    norm1: eqx.nn.LayerNorm
    norm2: eqx.nn.LayerNorm

    def __init__(self, config, key):
        attn_key, mlp_key = jax.random.split(key)
        biases = {f"use_{part}_bias": True for part in ("query", "key", "value", "output")}
        self.attn = eqx.nn.MultiheadAttention(config.num_attention_heads, config.hidden_size, **biases, key=attn_key)
        self.mlp = Mlp(config, mlp_key)
        self.norm1 = eqx.nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.norm2 = eqx.nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def __call__(self, x, key):
        h = jax.vmap(self.norm1)(x)
        x = x + self.attn(h, h, h)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norm2)(x), jax.random.split(key, len(x)))


class VisionTransformer(eqx.Module):
    cls: jax.Array
    positions: jax.Array
    patchify: PatchEmbed
    blocks: list[Block]
    norm: eqx.nn.LayerNorm
    head: eqx.nn.Linear

    def __init__(self, config, key):
        keys = jax.random.split(key, 3 + config.num_hidden_layers)
        tokens = 1 + (config.image_size // config.patch_size) ** 2
        self.cls = jnp.zeros((1, config.hidden_size))
        self.positions = 0.02 * jax.random.normal(keys[0], (tokens, config.hidden_size))
        self.patchify = PatchEmbed(config, keys[1])
        self.blocks = [Block(config, block_key) for block_key in keys[3:]]
        self.norm = eqx.nn.LayerNorm(config.hidden_size, eps=config.layer_norm_eps)
        self.head = eqx.nn.Linear(config.hidden_size, config.num_labels, key=keys[2])

    def __call__(self, image, key):
        x = jnp.concatenate([self.cls, self.patchify(image)]) + self.positions
        for block, block_key in zip(self.blocks, jax.random.split(key, len(self.blocks)), strict=True):
            x = block(x, block_key)
        return self.head(self.norm(x[0]))


def create(config):
    return eqx.nn.inference_mode(VisionTransformer(config, jax.random.key(0)))


@eqx.filter_jit
def classify(model, batch, key):
    return jax.vmap(model)(batch, jax.random.split(key, len(batch)))


def run(model, config, pixel_values):
    return classify(model, pixel_values, jax.random.key(1))


def map_weights(state, config):
    modules = {
        "patchify.proj": "vit.embeddings.patch_embeddings.projection",
        "norm": "vit.layernorm",
        "head": "classifier",
    }
    for i in range(config.num_hidden_layers):
        layer = f"vit.layers.{i}"
        modules |= {
            f"blocks.{i}.attn.query_proj": f"{layer}.attention.q_proj",
            f"blocks.{i}.attn.key_proj": f"{layer}.attention.k_proj",
            f"blocks.{i}.attn.value_proj": f"{layer}.attention.v_proj",
            f"blocks.{i}.attn.output_proj": f"{layer}.attention.o_proj",
            f"blocks.{i}.mlp.up": f"{layer}.mlp.fc1",
            f"blocks.{i}.mlp.down": f"{layer}.mlp.fc2",
            f"blocks.{i}.norm1": f"{layer}.layernorm_before",
            f"blocks.{i}.norm2": f"{layer}.layernorm_after",
        }
    weights = {
        f"{ours}.{leaf}": state[f"{theirs}.{leaf}"] for ours, theirs in modules.items() for leaf in ("weight", "bias")
    }
    return weights | {
        "patchify.proj.bias": weights["patchify.proj.bias"].reshape(-1, 1, 1),
        "cls": state["vit.embeddings.cls_token"][0],
        "positions": state["vit.embeddings.position_embeddings"][0],
    }


def faults(config):
    last = f"blocks.{config.num_hidden_layers - 1}"
    return [
        Fault("patch_kernel_height_and_width", "patchify.proj", Cause.TRANSPOSED, transposed("patchify.proj.weight")),
        Fault("cls_token_not_loaded", "", Cause.NEVER_LOADED, never_loaded("cls")),
        Fault("query_and_key_swapped", "blocks.1.attn.query_proj", Cause.SWAPPED_WEIGHTS,
              swapped("blocks.1.attn.query_proj", "blocks.1.attn.key_proj")),
        Fault("layers_swapped", "blocks.1.norm1", Cause.SWAPPED_LAYERS, swapped("blocks.1", "blocks.2")),
        Fault("value_bias_not_loaded", f"{last}.attn.value_proj", Cause.NEVER_LOADED,
              never_loaded(f"{last}.attn.value_proj.bias")),
        Fault("weight_through_bfloat16", "blocks.1.mlp.up", Cause.PRECISION, rounded("blocks.1.mlp.up.weight")),
        Fault("positions_off_by_one", "", None, changed("positions", lambda table: table[[*range(1, len(table)), 0]])),
        Fault("default_gelu", "blocks.0.mlp", Cause.ACTIVATION, Edit(", approximate=False", "")),
        Fault("dropout_on", "blocks.0.mlp.drop", Cause.DROPOUT, Edit("eqx.nn.inference_mode(", "(")),
        Fault("default_epsilon", "blocks.0.norm1", Cause.EPSILON,
              Edit(", eps=config.layer_norm_eps)\n        self.norm2", ")\n        self.norm2")),
        Fault("patches_by_column", "patchify", None, Edit("self.proj(image)", "self.proj(image).swapaxes(1, 2)")),
        Fault("mean_for_cls_token", "", None, Edit("self.norm(x[0])", "self.norm(x.mean(0))")),
    ]  # fmt: skip


FRAMEWORK = EQUINOX
REFERENCE = Reference(
    hub="google/vit-base-patch16-224",
    architecture="ViTForImageClassification",
    tiny={
        "image_size": 12,
        "patch_size": 4,
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_labels": 13,
    },
    inputs=lambda config, rng: images(config.image_size, rng),
)
