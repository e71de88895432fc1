"""Products in MLX, seen by wrapping its functions and the methods of its arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx

from weightport.tracing import values
from weightport.tracing.products.base import MOVES, PRODUCTS, Products
from weightport.tracing.recorders.mlx import MlxTap, has_values


@contextmanager
def watch(products: Products) -> Iterator[None]:
    tap = MlxTap(products.recording, values.is_module)

    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if name in MOVES or has_values([result]):  # Products inside `vmap` go unrecorded.
                products.called(tap, name, args, kwargs, result)
            return result

        return call

    with tap.running_eagerly(), ExitStack() as undo:
        for owner in (mx, mx.array):
            for name in vars(owner).keys() & {*MOVES, *PRODUCTS}:
                member = vars(owner)[name]
                if isinstance(member, property):
                    setattr(owner, name, property(watched(name, member.__get__)))
                elif callable(member):
                    setattr(owner, name, watched(name, member))
                undo.callback(setattr, owner, name, member)
        yield
