"""Records products with a weight, such as `x @ self.w`, which in hand-written layers have no module of their own."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import numpy as np

from weightport.frameworks import Template
from weightport.tracing import values
from weightport.tracing.products.base import Products
from weightport.tracing.recording import Recording

# Each has a module here with a context manager `watch(products)`.
_LIBRARIES = ("jax", "mlx", "torch")


@contextmanager
def watching_products(model: Any, recording: Recording) -> Iterator[Any]:
    """Record products while the block runs. Gives the model to run, which may be a copy."""
    slots = Template(model := _on_device(model)).slots
    products = Products(recording, {name: slot.array for name, slot in slots.items()})
    libraries = {slot.library.framework for slot in slots.values()}
    with ExitStack() as watching:
        for library in _LIBRARIES:
            if library in libraries:
                watching.enter_context(import_module(f"{__name__}.{library}").watch(products))
        yield model


def _on_device(model: Any) -> Any:
    """JAX takes a tree of NumPy arrays as weights, but what NumPy does to them can't be followed."""
    jax = sys.modules.get("jax")
    if jax is None or values.is_module(model):
        return model
    template = Template(model)
    on_host = {name: slot.array for name, slot in template.slots.items() if isinstance(slot.array, np.ndarray)}
    return template.put({name: jax.numpy.asarray(array) for name, array in on_host.items()})
