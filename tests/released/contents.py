"""What the stored files hold. Add to this freely, but change nothing that a release has written."""

import random

import ml_dtypes
import numpy as np

METADATA = {"note": "naïve, with a\nnew line"}
LONG_METADATA = {"note": "long " * 1000}
CONFIG = {"model": {"shape": (3, 4), "levels": {500: 1.5}}, "limit": float("inf"), "name": "é"}


def ramp(*shape, dtype=np.float32):
    return (np.arange(np.prod(shape, dtype=int)) % 13 - 5).reshape(shape).astype(dtype)


def wave(*shape, seed=0):
    return np.sin(np.arange(np.prod(shape)) ** 2 * 0.37 + seed).reshape(shape).astype(np.float32)


def tree():
    return {
        "layers": [{"weight": ramp(3, 5), "bias": ramp(3, dtype=np.float16)}, {"weight": ramp(2, 3, dtype=np.int32)}],
        "pair": (ramp(4, dtype=ml_dtypes.bfloat16), None),
        "by_number": {7: ramp(2, dtype=np.int64)},
        "step": 12,
        "name": "é",
        "empty": {},
    }


def rich_tree():
    """With the values that only our own encoding of trees can hold."""
    arrays = {"none": ramp(0, 3), "scalar": ramp(), "mask": ramp(5, dtype=bool), "a.b": ramp(2, dtype=np.complex64)}
    values = {"set": {1, 2}, "bytes": b"\x00\xff", "infinite": -float("inf"), "complex": 1 + 2j, "list": [1, "a", 0.1]}
    return tree() | arrays | values | {"float8": ramp(6, dtype=ml_dtypes.float8_e4m3fn)}


def flat():
    return {"fc.weight": ramp(3, 5), "fc.bias": ramp(3)}


def nested():
    return {"fc": {"weight": ramp(3, 5)}, "step": 12}


RECIPE = """\
version: 1
params:
  heads: {config: heads}
strip: [model.]
replace: {image_encoder: vision}
rules:
  # Fused, with unequal widths.
  - from: layers.{i}.{q,k}.weight
    to: block_{i}.qk.kernel
    ops:
      - concat: 0
      - rearrange: (heads d) in -> in heads d
  - from: experts.{e}.weight
    to: experts.kernel
    ops:
      - stack: e
  - from: norm.{weight|gamma}
    to: norm.scale
    ops:
      - cast: float16
  - from: vision.table
    to: table
    ops:
      - reshape: [-1]
      - pad: {axis: 0, after: 2}
  - drop: head.weight
    same_as: embedding
otherwise: keep
"""


def recipe_source():
    source = {f"layers.{i}.{n}.weight": wave(rows, 3, seed=i) for i in (0, 1) for n, rows in (("q", 6), ("k", 2))}
    source |= {f"experts.{e}.weight": wave(2, 3, seed=e) for e in range(3)}
    source |= {"norm.gamma": ramp(3), "image_encoder.table": ramp(2, 3)}
    source |= {"embedding": ramp(5, 3), "head.weight": ramp(5, 3)}
    return {f"model.{name}": array for name, array in source.items()}


BUILT_IN = {"llama-meta": {"num_attention_heads": 2, "num_key_value_heads": 1}, "gpt2-mlx": {}}


def built_in_source(recipe):
    if recipe == "gpt2-mlx":
        linear = {"attn.c_attn": (4, 12), "attn.c_proj": (4, 4), "mlp.c_fc": (4, 6), "mlp.c_proj": (6, 4)}
        layers = {f"h.0.{name}": shape for name, shape in (linear | {"ln_1": (4,), "ln_2": (4,)}).items()}
        layers["ln_f"] = (4,)
        shapes = {f"{name}.weight": shape for name, shape in (layers | {"wte": (5, 4), "wpe": (3, 4)}).items()}
        shapes |= {f"{name}.bias": shape[-1:] for name, shape in layers.items()}
    else:
        layer = {f"self_attn.{n}_proj": (4 if n in "kv" else 8, 8) for n in "qkvo"}
        layer |= {"mlp.gate_proj": (6, 8), "mlp.up_proj": (6, 8), "mlp.down_proj": (8, 6)}
        layer |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
        shapes = {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
        shapes |= {"model.embed_tokens.weight": (5, 8), "model.norm.weight": (8,), "lm_head.weight": (5, 8)}
    return {name: wave(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}


def torch_model(seed=0):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 2))
    for index, parameter in enumerate(model.parameters()):
        parameter.data.copy_(torch.from_numpy(wave(*parameter.shape, seed=seed + index)))
    return model


def run_torch(model):
    import torch

    return model(torch.from_numpy(wave(3, 4)))


def mlx_model(seed=0, eps=1e-5):
    import mlx.core as mx
    from mlx import nn

    model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6, eps), nn.Linear(6, 2))
    for index, layer in enumerate(model.layers):
        layer.weight = mx.array(wave(*layer.weight.shape, seed=seed + 2 * index))
        layer.bias = mx.array(wave(*layer.bias.shape, seed=seed + 2 * index + 1))
    return model


def run_mlx(model):
    import mlx.core as mx

    return model(mx.array(wave(3, 4)))


def jax_state(seed):
    import jax
    import optax

    params = {"w": jax.numpy.asarray(ramp(4, 3) + seed), "b": jax.numpy.full(3, seed, "bfloat16")}
    moments = jax.tree.map(lambda leaf: leaf + seed, optax.chain(optax.clip(1.0), optax.adam(0.1)).init(params))
    keys = {"key": jax.random.key(seed), "rbg": jax.random.key(seed, impl="rbg")}
    return {"params": params, "optimizer": moments, "epoch": seed, **keys}


def torch_state(steps, shard=None):
    import torch

    model = torch_model(seed=steps)
    if shard is not None:
        shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    state = {"model": model, "optimizer": optimizer, "schedule": torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)}
    for _ in range(steps):
        torch_step(state)
    return state


def torch_step(state):
    state["optimizer"].zero_grad()
    run_torch(state["model"]).square().mean().backward()
    state["optimizer"].step()
    state["schedule"].step()


def generators(seed):
    import torch

    return {
        "torch": torch.Generator().manual_seed(seed),
        "numpy": np.random.default_rng(seed),
        "legacy": np.random.RandomState(seed),
        "python": random.Random(seed),
    }


def mlx_state(steps):
    import mlx.core as mx
    from mlx import optimizers

    mx.random.seed(steps)
    state = {"model": mlx_model(seed=steps), "optimizer": optimizers.Adam(0.1), "dropout": mx.random.state}
    for _ in range(steps):
        mlx_step(state)
    return state


def mlx_step(state):
    from mlx import nn

    _, gradients = nn.value_and_grad(state["model"], lambda: run_mlx(state["model"]).square().mean())()
    state["optimizer"].update(state["model"], gradients)
