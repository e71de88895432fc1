"""Synthetic checkpoints for the benchmarks."""

import ml_dtypes
import numpy as np

Shapes = dict[str, tuple[int, ...]]


def decoder_shapes(layers: int = 12, width: int = 2048, hidden: int = 5632, vocabulary: int = 32000) -> Shapes:
    """A Llama-style decoder with a tied head: 1.36 GB in bfloat16 at the default sizes."""
    layer = {
        **{f"self_attn.{which}_proj.weight": (width, width) for which in "qkvo"},
        **{f"mlp.{which}_proj.weight": (hidden, width) for which in ("gate", "up")},
        "mlp.down_proj.weight": (width, hidden),
        **{f"{which}_layernorm.weight": (width,) for which in ("input", "post_attention")},
    }
    return {
        "model.embed_tokens.weight": (vocabulary, width),
        **{f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()},
        "model.norm.weight": (width,),
    }


def random_weights(shapes: Shapes, dtype: str = "bfloat16") -> dict[str, np.ndarray]:
    """Normal values as trained weights have. All tensors are windows on one pool, which keeps 13 GB in reach."""
    largest = max(int(np.prod(shape)) for shape in shapes.values())
    period = (np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.02).astype(
        getattr(ml_dtypes, dtype, dtype)
    )
    pool = np.resize(period, largest + len(shapes))
    return {name: pool[i : i + int(np.prod(shape))].reshape(shape) for i, (name, shape) in enumerate(shapes.items())}
