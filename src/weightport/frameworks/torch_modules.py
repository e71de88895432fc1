"""PyTorch's modules."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import torch

from weightport.frameworks import transformers
from weightport.frameworks.base import Container, Members
from weightport.frameworks.torch import is_distributed, place_of

Initializer = Callable[[Any], object]


class TorchModules(Container):
    framework = "torch"
    is_module = is_mutable = True

    def members(self, container: Any) -> Members:
        # Only the state dict knows what hooks rename, and what a module keeps besides parameters and buffers.
        return container.state_dict(keep_vars=True).items()

    def modules(self, container: Any) -> Iterable[tuple[str, Any]]:
        return container.named_modules(remove_duplicate=False)

    def with_members(self, container: Any, changes: Mapping[Any, Any]) -> Any:
        modules = list(container.modules())
        held = {id(tensor) for module in modules for _, tensor in _own_tensors(module)}
        new = {name: value for name, value in changes.items() if id(value) not in held}
        computed = _assign(container, new) if new else {}
        if computed or any(map(_reacts_to_loading, modules)):
            state = container.state_dict()
            state.update(computed)
            container.load_state_dict(state)
        return container

    def copy(self, container: Any) -> Any:
        return _copy_with(container, {})

    def concrete_copy(self, container: Any, device: Any) -> Any:
        tensors = [*container.parameters(), *container.buffers()]
        if not any(map(is_distributed, tensors)):  # FSDP forbids copies.
            container = _copy_with(container, {id(tensor): tensor for tensor in tensors})
        for path, name, values in list(_unstored_buffers(container)):
            if values is not None:
                module = container.get_submodule(path)
                setattr(module, name, values.to(place_of(module._buffers[name], device)))
        return container

    def unstored(self, container: Any) -> dict[str, bool]:
        found = _unstored_buffers(container)
        return {f"{path}.{name}" if path else name: values is not None for path, name, values in found}


def _own_tensors(module: Any) -> list[tuple[str, Any]]:
    return [*module._parameters.items(), *module._buffers.items()]


def _assign(model: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """Replace parameters and buffers by their names in the state dict. Returns the entries that are neither."""
    state = model.state_dict(keep_vars=True)
    pending = {id(state[name]): value for name, value in values.items()}
    places = [(module, name, id(old)) for module in model.modules() for name, old in _own_tensors(module)]
    for module, name, old in places:
        if old in pending:
            setattr(module, name, pending[old])
    held = {old for _, _, old in places}
    return {name: value for name, value in values.items() if id(state[name]) not in held}


def _reacts_to_loading(module: Any) -> bool:
    """Whether `load_state_dict` runs code of the module's own, which may derive something from the weights."""
    cls: type = type(module)
    return bool(module._load_state_dict_post_hooks) or _overrides_loading(cls)


@lru_cache(maxsize=1024)
def _overrides_loading(cls: Any) -> bool:
    return not cls._load_from_state_dict.__module__.startswith("torch.")


def _copy_with(model: Any, stand_ins: dict[int, Any]) -> Any:
    """A deep copy in which the objects with these ids have these stand-ins."""
    # Results of an earlier run, such as the weight under `weight_norm`, cannot be copied.
    attributes = (value for module in model.modules() for value in vars(module).values())
    results = {id(value): value for value in attributes if isinstance(value, torch.Tensor) and not value.is_leaf}
    return copy.deepcopy(model, stand_ins | results)


def _unstored_buffers(model: Any) -> Iterator[tuple[str, str, Any]]:
    """Each abstract buffer that is not persistent: its module's path, its name, and its values or None."""
    for path, module in model.named_modules():
        names = sorted(module._non_persistent_buffers_set)
        if abstract := [name for name in names if getattr(module._buffers.get(name), "is_meta", False)]:
            attempt = partial(_initial_values, module, abstract, _initializer(model, path))
            values = attempt("meta") or attempt("cpu")  # Some make a buffer on the device of a weight.
            yield from ((path, name, values.get(name)) for name in abstract)


def _initializer(model: Any, path: str) -> Initializer | None:
    """How a module that was built on `meta` gets its buffers in timm, in transformers and under FSDP."""
    cls = type(model.get_submodule(path))
    segments = path.split(".")
    around = (model.get_submodule(".".join(segments[:depth])) for depth in range(len(segments), -1, -1))
    pretrained = (module._init_weights for module in around if transformers.is_model(module))
    return getattr(cls, "init_non_persistent_buffers", None) or next(pretrained, getattr(cls, "reset_parameters", None))


def _initial_values(module: Any, names: list[str], initialize: Initializer | None, device: str) -> dict[str, Any]:
    """The buffers that an initializer sets. It runs twice, on zeros and on ones, so that none can pass unset."""
    if initialize is None:
        return {}
    first, second = (_stand_in(module, device, fill, names) for fill in (0, 1))
    try:
        with torch.no_grad(), torch.device("cpu"):
            initialize(first)
            initialize(second)
    except (RuntimeError, NotImplementedError):  # It needs the values of the weights.
        return {}
    pairs = {name: (first._buffers[name], second._buffers[name]) for name in names}
    return {name: one for name, (one, other) in pairs.items() if not one.is_meta and torch.equal(one, other)}


def _stand_in(module: Any, device: str, fill: int, concrete: Iterable[str] = ()) -> Any:
    """A copy that an initializer may write to. Only the `concrete` buffers take memory."""

    def abstract(tensor: Any) -> Any:
        if tensor is None:
            return None
        broadcast = torch.full((), fill, dtype=tensor.dtype, device=device).expand(tensor.shape)
        return broadcast.contiguous() if broadcast.is_meta else broadcast

    twin, children = object.__new__(type(module)), module._modules.items()
    vars(twin).update(
        vars(module),
        _modules={name: child if child is None else _stand_in(child, device, fill) for name, child in children},
        _parameters={name: abstract(tensor) for name, tensor in module._parameters.items()},
        _buffers={name: abstract(tensor) for name, tensor in module._buffers.items()},
    )
    twin._buffers.update({name: torch.full_like(twin._buffers[name], fill, device="cpu") for name in concrete})
    return twin
