"""Create, read and fill a model by each framework's own means."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from benchmarks.ports.reference import Arrays


def to_numpy(array: Any) -> np.ndarray:
    """Copy any framework's array, keeping bfloat16."""
    library = type(array).__module__.partition(".")[0]
    is_bfloat16 = str(array.dtype).endswith("bfloat16")
    if library == "torch":
        array = array.detach().float().numpy() if is_bfloat16 else array.detach().numpy()
    elif library == "mlx" and is_bfloat16:
        import mlx.core as mx

        array = array.astype(mx.float32)
    return np.array(array, dtype=ml_dtypes.bfloat16 if is_bfloat16 else None)


class Framework(Protocol):
    name: str

    def array(self, value: np.ndarray) -> Any: ...

    def create(self, make: Callable[[], Any], dtype: str) -> Any:
        """Call `make` with a fixed seed, and give the model's tensors this dtype."""

    def tensors(self, model: Any) -> dict[str, Any]: ...

    def load(self, model: Any, weights: Arrays) -> Any:
        """Return the model with these tensors replaced; a mutable one is filled in place."""


class Torch:
    name = "torch"

    def array(self, value):
        import torch

        if value.dtype == ml_dtypes.bfloat16:
            return torch.tensor(value.astype(np.float32)).bfloat16()
        return torch.tensor(value)

    def create(self, make, dtype):
        import torch

        with torch.random.fork_rng():
            torch.manual_seed(1)
            return make().to(getattr(torch, dtype))

    def tensors(self, model):
        return model.state_dict()

    def load(self, model, weights):
        model.load_state_dict({name: self.array(value) for name, value in weights.items()}, strict=False)
        return model


class Mlx:
    name = "mlx"

    def array(self, value):
        import mlx.core as mx

        if value.dtype == ml_dtypes.bfloat16:
            return mx.array(value.view(np.uint16)).view(mx.bfloat16)
        return mx.array(value)

    def create(self, make, dtype):
        import mlx.core as mx

        mx.random.seed(1)
        model = make()
        model.set_dtype(getattr(mx, dtype))
        return model

    def tensors(self, model):
        from mlx.utils import tree_flatten

        return dict(tree_flatten(model.parameters()))

    def load(self, model, weights):
        return model.load_weights([(name, self.array(value)) for name, value in weights.items()], strict=False)


class Pytree:
    """An Equinox module, or the parameters of a Linen or Haiku model."""

    def __init__(self, name: str):
        self.name = name

    def array(self, value):
        import jax

        return jax.device_put(np.array(value))

    def create(self, make, dtype):
        import jax

        # The default generator takes over a second to compile for each shape of kernel.
        with jax.default_prng_impl("rbg"):
            model = make()
        tensors = self.tensors(model).items()
        return self.load(
            model, {name: np.asarray(value).astype(dtype) for name, value in tensors if value.dtype != dtype}
        )

    def tensors(self, model):
        import jax

        leaves = jax.tree.leaves_with_path(model)
        return {self._name(path): leaf for path, leaf in leaves if isinstance(leaf, jax.Array)}

    def load(self, model, weights):
        import jax

        def fill(path, leaf):
            name = self._name(path)
            return self.array(weights[name]) if name in weights else leaf

        return jax.tree.map_with_path(fill, model)

    def _name(self, path):
        import jax

        return jax.tree_util.keystr(path, simple=True, separator=".")


class Nnx(Pytree):
    def tensors(self, model):
        return {name: variable[...] for name, variable in self._variables(model).items()}

    def load(self, model, weights):
        variables = self._variables(model)
        for name, value in weights.items():
            variables[name].set_value(self.array(value))
        return model

    def _variables(self, model):
        from flax import nnx

        state = nnx.to_flat_state(nnx.state(model, nnx.Not(nnx.RngState)))
        return {".".join(map(str, path)): functools.reduce(_child, path, model) for path, _ in state}


class Keras(Pytree):
    def create(self, make, dtype):
        import jax
        import keras

        previous = keras.config.dtype_policy()
        keras.config.set_dtype_policy(dtype)
        keras.utils.set_random_seed(1)
        try:
            with jax.threefry_partitionable(False):  # Several times quicker to compile.
                return make()
        finally:
            keras.config.set_dtype_policy(previous)

    def tensors(self, model):
        return {name: variable.value for name, variable in self._variables(model)}

    def load(self, model, weights):
        for name, variable in self._variables(model):
            if name in weights:
                variable.assign(weights[name])
        return model

    def _variables(self, node, path=()):
        """Name variables by attribute, without the underscore of `_kernel` or `_query_dense`."""
        import keras

        if isinstance(node, keras.Variable):
            yield ".".join(path), node
        elif isinstance(node, list):
            for index, child in enumerate(node):
                yield from self._variables(child, (*path, str(index)))
        elif isinstance(node, keras.Layer):
            for name, child in vars(node).items():
                if not (name.startswith("_") and isinstance(child, list)):  # Those are Keras's own registers.
                    yield from self._variables(child, (*path, name.lstrip("_")))


def _child(node: Any, key: str | int) -> Any:
    return node[key] if isinstance(key, int) else getattr(node, key)


TORCH = Torch()
MLX = Mlx()
NNX = Nnx("nnx")
LINEN = Pytree("linen")
HAIKU = Pytree("haiku")
EQUINOX = Pytree("equinox")
KERAS = Keras("keras")
