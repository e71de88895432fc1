"""SAM's mask decoder in Flax NNX, prompted with a box: transposed convolutions, and most of the source left over."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, swapped, transposed
from benchmarks.ports.frameworks import NNX
from benchmarks.ports.reference import Reference


class Attend(nnx.Module):
    def __init__(self, config, shrink, rngs):
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.wq = nnx.Linear(width, width // shrink, rngs=rngs)
        self.wk = nnx.Linear(width, width // shrink, rngs=rngs)
        self.wv = nnx.Linear(width, width // shrink, rngs=rngs)
        self.wo = nnx.Linear(width // shrink, width, rngs=rngs)

    def __call__(self, q, k, v):
        q, k, v = (x.reshape(*x.shape[:2], self.heads, -1) for x in (self.wq(q), self.wk(k), self.wv(v)))
        return self.wo(nnx.dot_product_attention(q, k, v).reshape(*q.shape[:2], -1))


class Perceptron(nnx.Module):
    def __init__(self, sizes, rngs):
        self.dense = nnx.List([nnx.Linear(sizes[i], sizes[i + 1], rngs=rngs) for i in range(len(sizes) - 1)])

    def __call__(self, x):
        for dense in self.dense[:-1]:
            x = nnx.relu(dense(x))
        return self.dense[-1](x)


class TwoWayBlock(nnx.Module):
    def __init__(self, config, rngs):
        width = config.hidden_size
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(4)])
        self.write = Attend(config, 2, rngs)
        self.read = Attend(config, 2, rngs)
        self.talk = Attend(config, 1, rngs)
        self.think = Perceptron([width, config.mlp_dim, width], rngs)

    def __call__(self, tokens, image, prompt, grid, first):
        if first:
            tokens = self.norms[0](self.talk(tokens, tokens, tokens))
        else:
            tokens = self.norms[0](tokens + self.talk(tokens + prompt, tokens + prompt, tokens))
        tokens = self.norms[1](tokens + self.read(tokens + prompt, image + grid, image))
        tokens = self.norms[2](tokens + self.think(tokens))
        return tokens, self.norms[3](image + self.write(image + grid, tokens + prompt, tokens))


class Upsample(nnx.Module):
    def __init__(self, width, rngs):
        self.up1 = nnx.ConvTranspose(width, width // 4, (2, 2), (2, 2), rngs=rngs)
        self.ln = nnx.LayerNorm(width // 4, rngs=rngs)
        self.up2 = nnx.ConvTranspose(width // 4, width // 8, (2, 2), (2, 2), rngs=rngs)

    def __call__(self, x):
        x = nnx.gelu(self.ln(self.up1(x)), approximate=False)
        return nnx.gelu(self.up2(x), approximate=False)


class MaskHead(nnx.Module):
    def __init__(self, config, rngs):
        width, masks = config.hidden_size, config.num_multimask_outputs + 1
        self.frequencies = nnx.Param(jnp.ones((2, width // 2)))
        self.corners = nnx.Param(jnp.zeros((2, width)))
        self.queries = nnx.Param(jnp.zeros((1 + masks, width)))
        self.no_mask = nnx.Param(jnp.zeros(width))
        self.blocks = nnx.List([TwoWayBlock(config, rngs) for _ in range(config.num_hidden_layers)])
        self.last_read = Attend(config, 2, rngs)
        self.last_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.upsample = Upsample(width, rngs)
        self.hyper = nnx.List([Perceptron([width, width, width, width // 8], rngs) for _ in range(masks)])

    def locate(self, points):
        angles = 2 * np.pi * ((2 * points - 1).astype(self.frequencies.dtype) @ self.frequencies[...])
        return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)

    def __call__(self, features, box):
        _, side, _, width = features.shape
        centres = (np.arange(side, dtype=np.float32) + 0.5) / side
        grid = self.locate(jnp.stack(np.meshgrid(centres, centres), axis=-1)).reshape(1, -1, width)
        prompt = jnp.concatenate([self.queries[...], self.locate(box) + self.corners[...]])[None]
        tokens, image = prompt, features.reshape(1, -1, width) + self.no_mask[...]
        for i, block in enumerate(self.blocks):
            tokens, image = block(tokens, image, prompt, grid, first=i == 0)
        tokens = self.last_norm(tokens + self.last_read(tokens + prompt, image + grid, image))
        pixels = self.upsample(image.reshape(features.shape))
        filters = jnp.stack([hyper(tokens[:, 1 + i]) for i, hyper in enumerate(self.hyper)], axis=1)
        return jnp.einsum("bmc,bhwc->bmhw", filters, pixels)[:, None, 1:]


def create(config):
    return MaskHead(config.mask_decoder_config, nnx.Rngs(0))


def run(model, config, image_embeddings, input_boxes):
    box = (input_boxes.reshape(2, 2) + 0.5) / config.prompt_encoder_config.image_size
    return model(image_embeddings.transpose(0, 2, 3, 1), box)


def map_weights(state, config):
    weights = {
        "frequencies": state["shared_image_embedding.positional_embedding"],
        "corners": np.concatenate([state[f"prompt_encoder.point_embed.{i}.weight"] for i in (2, 3)]),
        "queries": np.concatenate([state[f"mask_decoder.{name}.weight"] for name in ("iou_token", "mask_tokens")]),
        "no_mask": state["prompt_encoder.no_mask_embed.weight"][0],
    }

    def copy(ours, theirs):
        weight = state[f"mask_decoder.{theirs}.weight"]
        weights[f"{ours}.bias"] = state[f"mask_decoder.{theirs}.bias"]
        if weight.ndim == 1:
            weights[f"{ours}.scale"] = weight
        else:
            # Unlike torch, Flax does not mirror the kernel of a transposed convolution.
            weights[f"{ours}.kernel"] = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 0, 1)[::-1, ::-1]

    def copy_attention(ours, theirs):
        for part in ("q", "k", "v", "out"):
            copy(f"{ours}.w{part[0]}", f"{theirs}.{part}_proj")

    for i in range(config.mask_decoder_config.num_hidden_layers):
        ours, theirs = f"blocks.{i}", f"transformer.layers.{i}"
        copy_attention(f"{ours}.talk", f"{theirs}.self_attn")
        copy_attention(f"{ours}.read", f"{theirs}.cross_attn_token_to_image")
        copy_attention(f"{ours}.write", f"{theirs}.cross_attn_image_to_token")
        for j in range(2):
            copy(f"{ours}.think.dense.{j}", f"{theirs}.mlp.lin{j + 1}")
        for j in range(4):
            copy(f"{ours}.norms.{j}", f"{theirs}.layer_norm{j + 1}")
    copy_attention("last_read", "transformer.final_attn_token_to_image")
    copy("last_norm", "transformer.layer_norm_final_attn")
    copy("upsample.up1", "upscale_conv1")
    copy("upsample.ln", "upscale_layer_norm")
    copy("upsample.up2", "upscale_conv2")
    for i in range(config.mask_decoder_config.num_multimask_outputs + 1):
        for j, part in enumerate(["proj_in", "layers.0", "proj_out"]):
            copy(f"hyper.{i}.dense.{j}", f"output_hypernetworks_mlps.{i}.{part}")
    return weights


def faults(config):
    return [
        Fault("kernel_not_mirrored", "upsample.up1", None, changed("upsample.up1.kernel", lambda k: k[::-1, ::-1])),
        Fault("height_and_width", "upsample.up2", Cause.TRANSPOSED,
              changed("upsample.up2.kernel", lambda k: k.swapaxes(0, 1))),
        Fault("hypernetwork_transposed", "hyper.2.dense.1", Cause.TRANSPOSED, transposed("hyper.2.dense.1.kernel")),
        Fault("last_norms_swapped", "blocks.1.norms.2", Cause.SWAPPED_WEIGHTS,
              swapped("blocks.1.norms.2", "blocks.1.norms.3")),
        Fault("no_mask_not_loaded", "", Cause.NEVER_LOADED, never_loaded("no_mask")),
        Fault("tanh_gelu", "upsample", Cause.ACTIVATION, Edit("self.up2(x), approximate=False", "self.up2(x)")),
        Fault("epsilon", "last_norm", Cause.EPSILON, Edit("epsilon=1e-5", "epsilon=1e-3")),
        Fault("positions_added_to_values", "blocks.0", None,
              Edit("grid, tokens + prompt, tokens)", "grid, tokens + prompt, tokens + prompt)")),
    ]  # fmt: skip


def _features_and_box(config, rng):
    prompt = config.prompt_encoder_config
    side = prompt.image_embedding_size
    return {
        "image_embeddings": rng.standard_normal((1, prompt.hidden_size, side, side), np.float32) / 5,
        "input_boxes": np.array([[[1, 2, 6, 5]]]) * prompt.image_size // 8,
    }


FRAMEWORK = NNX
REFERENCE = Reference(
    hub="facebook/sam-vit-base",
    architecture="SamModel",
    tiny={
        "vision_config": {
            "hidden_size": 16,
            "output_channels": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 80,
            "num_pos_feats": 16,
        },
        "prompt_encoder_config": {"hidden_size": 32, "image_size": 80},
        "mask_decoder_config": {"hidden_size": 32, "mlp_dim": 56, "num_attention_heads": 4, "iou_head_hidden_dim": 32},
    },
    inputs=_features_and_box,
    output="pred_masks",
)
