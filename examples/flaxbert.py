"""BERT from the Hugging Face hub as a FlaxBERT tree: run it in JAX, check it against transformers, then fine-tune.

python examples/flaxbert.py [MODEL]     # a hub name or a folder; google-bert/bert-base-uncased by default
"""

import os
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
import transformers

import weightport as wp


def layer_norm(p, x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-12) * p["scale"] + p["bias"]


def dense(p, x):
    return x @ p["kernel"] + p["bias"]


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


def attention(p, x, mask):
    q, k, v = (
        jnp.einsum("bti,hid->bhtd", x, p[n]["kernel"]) + p[n]["bias"][:, None] for n in ("query", "key", "value")
    )
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1]) - 1e9 * (1 - mask[:, None, None])
    heads = jnp.einsum("bhtd,hdo->bhto", jax.nn.softmax(scores) @ v, p["output"]["kernel"])
    return (heads + p["output"]["bias"][:, None]).sum(1)


@jax.jit
def encode(p, ids, types, mask):
    x = p["word_embeddings"]["embedding"][ids] + p["type_embeddings"]["embedding"][types]
    x = layer_norm(p["embeddings_layer_norm"], x + p["position_embeddings"]["embedding"][:, : ids.shape[1]])
    for i in range(sum(name.startswith("encoder_layer_") for name in p)):
        layer = p[f"encoder_layer_{i}"]
        x = layer_norm(layer["self_attention_layer_norm"], x + attention(layer["self_attention"]["attn"], x, mask))
        hidden = gelu(dense(layer["feed_forward"]["intermediate"], x))
        x = layer_norm(layer["output_layer_norm"], x + dense(layer["feed_forward"]["output"], hidden))
    return x


@jax.jit
def classify(params, x):
    pooled = jnp.tanh(dense(params["bert"]["pooler"], x[:, 0]))
    return pooled @ params["classification"]["kernel"].T + params["classification"]["bias"]


@jax.jit
def predict_tokens(params, x):
    x = layer_norm(params["predictions_transform_layernorm"], gelu(dense(params["predictions_transform_dense"], x)))
    return x @ params["bert"]["word_embeddings"]["embedding"].T + params["predictions_output"]["bias"]


def as_jax(checkpoint):
    return jax.tree.map(jnp.asarray, checkpoint.tree())


def main(model="google-bert/bert-base-uncased"):
    reference = transformers.BertForPreTraining.from_pretrained(model, dtype=torch.float64).eval()
    ids = np.array([[101, 1996, 3007, 1997, 2605, 2003, 103, 1012, 102], [101, 7592, 102, 2088, 999, 102, 0, 0, 0]])
    mask, types = (ids > 0).astype(int), np.array([[0] * 9, [0] * 3 + [1] * 6])
    ids %= reference.config.vocab_size
    with torch.no_grad():
        expected = reference(*map(torch.tensor, (ids, mask, types)))
    del reference

    with tempfile.TemporaryDirectory() as folder:
        converted = Path(folder, "bert-flax.npz")
        print(wp.convert(model if os.path.isdir(model) else f"hf://{model}", converted, recipe="flaxbert"))
        with wp.open(converted) as checkpoint:
            params = as_jax(checkpoint)
            x = encode(params["bert"], ids, types, mask)
            errors = [
                np.abs(predict_tokens(params, x) - expected.prediction_logits.numpy()).max(),
                np.abs(classify(params, x) - expected.seq_relationship_logits.numpy()).max(),
            ]
            print(f"Largest difference from transformers' logits: {max(errors):.1e}")

            plan = wp.Recipe.open("flaxbert-finetune").plan(checkpoint, params={"num_classes": 3})
            print(f"For fine-tuning: {plan.report}; logits of shape {classify(as_jax(plan.checkpoint), x).shape}")
    return max(errors)


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) < 1e-4 else 1)
