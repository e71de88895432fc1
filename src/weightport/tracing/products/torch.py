"""Products in torch, seen through a function mode."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from weightport.tracing import values
from weightport.tracing.products.base import Products
from weightport.tracing.recorders.torch import TorchTap


def watch(products: Products) -> TorchFunctionMode:
    return _Watcher(products)


class _Watcher(TorchFunctionMode):
    def __init__(self, products: Products) -> None:
        super().__init__()
        self._products = products
        self._tap = TorchTap(products.recording, values.is_module)

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.multi_head_attention_forward:
            with self:  # A mode is off inside the functions that it handles, and this one has products within.
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        result = function(*args, **kwargs)
        # A property such as `T` arrives as its descriptor's `__get__`.
        named = getattr(function, "__self__", None) if getattr(function, "__name__", "") == "__get__" else function
        self._products.called(self._tap, getattr(named, "__name__", ""), args, kwargs, result)
        return result
