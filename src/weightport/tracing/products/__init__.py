"""Records products with a weight, such as `x @ self.w`, which in hand-written layers have no module of their own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from weightport.frameworks import Template
from weightport.tracing.products.base import Products
from weightport.tracing.recording import Recording

# Each has a module here with a context manager `watch(products)`.
_LIBRARIES = ("jax", "mlx", "torch")


@contextmanager
def watching_products(model: Any, recording: Recording) -> Iterator[None]:
    slots = Template(model).slots
    products = Products(recording, {name: slot.array for name, slot in slots.items()})
    libraries = {slot.library.framework for slot in slots.values()}
    with ExitStack() as watching:
        for library in _LIBRARIES:
            if library in libraries:
                watching.enter_context(import_module(f"{__name__}.{library}").watch(products))
        yield
