"""Products in JAX, seen where its primitives are evaluated. There, below every transform, all arrays have values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from weightport.tracing import values
from weightport.tracing.products.base import Products
from weightport.tracing.recorders.base import Tap

_MOVES = (
    lax.transpose_p,
    lax.reshape_p,
    lax.squeeze_p,
    lax.broadcast_in_dim_p,
    lax.convert_element_type_p,
    lax.slice_p,
    lax.dynamic_slice_p,
)


@contextmanager
def watch(products: Products) -> Iterator[None]:
    observers = {lax.dot_general_p: _dot, lax.conv_general_dilated_p: _conv} | dict.fromkeys(_MOVES, _move)
    with jax.disable_jit(), ExitStack() as undo:
        for primitive, observe in observers.items():
            undo.callback(primitive.def_impl, primitive.impl)
            primitive.def_impl(_watched(primitive.impl, partial(observe, products)))
        yield


def _watched(evaluate: Callable[..., Any], observe: Callable[..., None]) -> Callable[..., Any]:
    def evaluate_and_observe(*operands: Any, **options: Any) -> Any:
        result = evaluate(*operands, **options)
        observe(operands, result, options)
        return result

    return evaluate_and_observe


def _move(products: Products, operands: Sequence[Any], result: Any, options: Any) -> None:
    products.moved(operands[0], result)


def _conv(products: Products, operands: Sequence[Any], result: Any, options: Any) -> None:
    x, kernel = operands
    if products.is_wanted(operands) and products.is_weight(kernel):
        products.record(Tap(products.recording, values.is_module), "conv", x, result, kernel)


def _dot(products: Products, operands: Sequence[Any], result: Any, options: Any) -> None:
    """Record it as a linear layer would be, with the features last, wherever `vmap` has put the batch."""
    if not products.is_wanted(operands):
        return
    contracted, shared = options["dimension_numbers"]
    side = int(products.is_weight(operands[0]))  # That of the activation.
    x, weight, y = np.asarray(operands[side]), operands[1 - side], np.asarray(result)
    x = np.moveaxis(x, (*shared[side], *contracted[side]), range(-len(shared[side]) - len(contracted[side]), 0))
    # The result has the shared axes, then the free axes of the left operand, then those of the right.
    free = weight.ndim - len(shared[side]) - len(contracted[side])
    start = len(shared[side]) if side else y.ndim - free
    features = (*range(len(shared[side])), *range(start, start + free))
    y = np.moveaxis(y, features, range(-len(features), 0))
    products.record(Tap(products.recording, values.is_module), "linear", x, y, weight)
