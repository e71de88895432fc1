"""A stack of linear layers in each framework, with the framework's own way to save and load it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Size:
    title: str
    blocks: int
    layers: int
    """In each block."""
    width: int

    def nested(self, layer: Callable[[], Any], group: Callable[[list[Any]], Any]) -> Any:
        return group([group([layer() for _ in range(self.layers)]) for _ in range(self.blocks)])


@dataclass(frozen=True)
class Stack:
    model: Any
    peer: str
    suffix: str
    save: Callable[[Path], object]
    load: Callable[[Path], object]
    wait: Callable[[Any], object] = lambda model: None
    """Returns once the values are in the model's own memory."""


def torch_stack(size: Size) -> Stack:
    from safetensors.torch import load_file, save_file
    from torch import nn

    model = size.nested(lambda: nn.Linear(size.width, size.width), nn.ModuleList)
    return Stack(
        model,
        "safetensors",
        ".safetensors",
        save=lambda path: save_file(model.state_dict(), path),
        load=lambda path: model.load_state_dict(load_file(path)),
    )


def mlx_stack(size: Size) -> Stack:
    import mlx.core as mx
    from mlx import nn

    model = size.nested(lambda: nn.Linear(size.width, size.width), lambda layers: nn.Sequential(*layers))
    model.apply(mx.ones_like)  # Random numbers take MLX long on the CPU.
    return Stack(
        model,
        "`save_weights`, `load_weights`",
        ".safetensors",
        save=lambda path: model.save_weights(str(path)),
        load=lambda path: model.load_weights(str(path)),
        wait=lambda model: mx.eval(model.parameters()),
    )


def _dense_parameters(size: Size) -> dict[str, Any]:
    import jax

    return jax.device_put({"kernel": np.ones((size.width, size.width), "f4"), "bias": np.ones(size.width, "f4")})


def linen_stack(size: Size) -> Stack:
    import jax
    from flax import serialization

    tree = size.nested(lambda: _dense_parameters(size), lambda parts: {f"at_{i}": p for i, p in enumerate(parts)})
    return Stack(
        tree,
        "msgpack",
        ".msgpack",
        save=lambda path: path.write_bytes(serialization.to_bytes(tree)),
        load=lambda path: jax.device_put(serialization.from_bytes(tree, path.read_bytes())),
        wait=jax.block_until_ready,
    )


def nnx_stack(size: Size) -> Stack:
    import jax
    from flax import nnx, serialization

    class Linear(nnx.Linear):
        def __init__(self) -> None:
            for name, array in _dense_parameters(size).items():
                setattr(self, name, nnx.Param(array))

    def load(path: Path) -> Any:
        nnx.update(model, jax.device_put(nnx.restore_int_paths(serialization.msgpack_restore(path.read_bytes()))))
        return model

    model = size.nested(Linear, nnx.List)
    return Stack(
        model,
        "msgpack",
        ".msgpack",
        save=lambda path: path.write_bytes(serialization.to_bytes(nnx.to_pure_dict(nnx.state(model)))),
        load=load,
        wait=jax.block_until_ready,
    )


def equinox_stack(size: Size) -> Stack:
    import equinox as eqx
    import jax

    layer = jax.tree.structure(eqx.filter_eval_shape(eqx.nn.Linear, size.width, size.width, key=jax.random.key(0)))
    model = size.nested(lambda: layer.unflatten(reversed(_dense_parameters(size).values())), eqx.nn.Sequential)
    return Stack(
        model,
        "`tree_serialise_leaves`",
        ".eqx",
        save=lambda path: eqx.tree_serialise_leaves(path, model),
        load=lambda path: eqx.tree_deserialise_leaves(path, model),
        wait=jax.block_until_ready,
    )


def keras_stack(size: Size) -> Stack:
    os.environ.setdefault("KERAS_BACKEND", "jax")
    import jax
    import keras

    def dense() -> Any:
        layer = keras.layers.Dense(size.width, kernel_initializer="ones")
        layer.build((size.width,))
        return layer

    def group(layers: list[Any]) -> Any:
        model = keras.Model()
        model.parts, model.built = layers, True
        return model

    model = size.nested(dense, group)
    variables = model.weights
    return Stack(
        model,
        "`save_weights`, `load_weights`",
        ".weights.h5",
        save=model.save_weights,
        load=model.load_weights,
        wait=lambda _: jax.block_until_ready([variable.value for variable in variables]),
    )


STACKS = {
    "torch": torch_stack,
    "MLX": mlx_stack,
    "Linen": linen_stack,
    "NNX": nnx_stack,
    "Equinox": equinox_stack,
    "Keras": keras_stack,
}
