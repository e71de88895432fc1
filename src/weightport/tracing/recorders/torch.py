"""Records torch modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized

from weightport import frameworks
from weightport.tracing.recorders.base import Recorder, Tap
from weightport.tracing.recorders.state import preserved
from weightport.tracing.recording import Site
from weightport.tracing.values import regrouped


class TorchTap(Tap):
    @contextmanager
    def running_eagerly(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(torch.random.fork_rng(_accelerators_in_use()))
            undo.enter_context(torch.compiler.set_stance("force_eager"))
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            yield

    def is_array(self, value: Any) -> bool:
        is_ragged_or_sparse = isinstance(value, torch.Tensor) and (value.is_nested or value.layout != torch.strided)
        return super().is_array(value) and not is_ragged_or_sparse

    def send(self, event: Callable[..., object], site: Site, *groups: Mapping[str, Any]) -> None:
        if not torch._C._are_functorch_transforms_active():
            super().send(event, site, *groups)
            return

        def receive(*tensors: Any) -> None:
            event(self.recording, site, *regrouped(groups, tensors))

        _Deliver.apply(receive, *(tensor for group in groups for tensor in group.values()))


class TorchRecorder(Recorder):
    framework = "torch"
    tap_type = TorchTap
    main_method = "forward"

    @contextmanager
    def watch(self, model: Any) -> Iterator[Any]:
        named = list(frameworks.modules(model))
        modules = list({id(module): module for _, module in named}.values())
        # A parametrization computes a weight, not an activation.
        computed = {id(part) for m in modules if is_parametrized(m) for part in m.parametrizations.modules()}
        places = self.places((path, module) for path, module in named if id(module) not in computed)
        with (
            preserved(vars(module) for module in modules),
            _parameters_preserved(modules),
            _buffers_copied(modules),
            self.patched(modules, torch.nn.Module, lambda module: places.get(id(module))),
        ):
            yield model


def _accelerators_in_use() -> list[int]:
    """Asking an idle device for its random state would start it up."""
    library = torch.get_device_module()
    is_idle = library is torch.cpu or not getattr(library, "is_initialized", lambda: True)()
    return [] if is_idle else list(range(library.device_count()))


@contextmanager
def _parameters_preserved(modules: list[Any]) -> Iterator[None]:
    """Undo a `backward()` or a `model.to(...)` in the run."""
    saved = [(p, p.data, p.grad) for module in modules for p in module.parameters(recurse=False)]
    try:
        for parameter, _, _ in saved:
            parameter.grad = None
        yield
    finally:
        for parameter, data, grad in saved:
            parameter.grad = None
            parameter.data = data
            parameter.grad = grad


@contextmanager
def _buffers_copied(modules: list[Any]) -> Iterator[None]:
    """Let the run update copies of the running statistics, and of tensors kept in plain attributes."""
    holders = [holder for module in modules for holder in (module._buffers, vars(module))]
    saved = [(holder, name, value) for holder in holders for name, value in holder.items() if torch.is_tensor(value)]
    copies = {id(tensor): tensor.clone() for _, _, tensor in saved}
    try:
        for holder, name, tensor in saved:
            holder[name] = copies[id(tensor)]
        yield
    finally:
        for holder, name, tensor in saved:
            holder[name] = tensor


class _Deliver(torch.autograd.Function):
    """Hands plain tensors to a function even inside `torch.func` transforms, with mapped axes first."""

    @staticmethod
    def forward(receive: Callable[..., object], *tensors: Any) -> None:
        receive(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: None) -> None:
        pass

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], receive: Any, *tensors: Any) -> tuple[None, None]:
        moved = [t if axis is None else t.movedim(axis, 0) for t, axis in zip(tensors, axes[1:], strict=True)]
        return _Deliver.apply(receive, *moved), None
