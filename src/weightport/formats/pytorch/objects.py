"""Readers for the objects that torch pickles: tensors, their wrappers, and modules."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial
from typing import Any

from weightport.formats.pickles.graph import PERSISTENT, Node, members
from weightport.formats.pickles.standard import STANDARD_READERS, first_argument
from weightport.formats.pickles.trees import Reader, Unfolder
from weightport.formats.pytorch.dtypes import TORCH_TYPES
from weightport.formats.pytorch.storages import Storages, parse_reference, unsupported, window, with_flags
from weightport.tensors.tensor import Tensor

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")


class TorchUnfolder(Unfolder):
    """`scripted` has the names of the parameters and buffers of each TorchScript class."""

    def __init__(self, where: str, storages: Storages, scripted: Mapping[str, Collection[str]] | None = None) -> None:
        super().__init__(where, _READERS)
        self.storages = storages
        self._scripted = scripted or {}

    def read_unknown(self, node: Node, name: str) -> Any:
        """A module of any class reads as its state dict."""
        named = self.attributes(node)
        if node.kind in self._scripted and named:
            own = [(key, value) for key, value in named.items() if key in self._scripted[node.kind]]
            below = [(key, value) for key, value in named.items() if getattr(value, "kind", None) in self._scripted]
        elif all(isinstance(named.get(part), Node) for part in _MODULE_PARTS):
            own, below = list(self._own_state(named)), list(self.fields(named["_modules"]).items())
        else:
            return super().read_unknown(node, name)
        state = {key: value for key, value in self.mapping(own, name).items() if value is not None}
        for key, child in self.mapping(below, name).items():
            if isinstance(child, dict):
                state.update({f"{key}.{inner}": value for inner, value in child.items()})
            elif self.holds_tensors(child):
                state[key] = child
        return state

    def _own_state(self, named: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        unsaved = members(named.get("_non_persistent_buffers_set", ()))
        self.spend(unsaved)
        skipped = {key for key in unsaved if type(key) is str}
        yield from self.fields(named["_parameters"]).items()
        yield from ((key, value) for key, value in self.fields(named["_buffers"]).items() if key not in skipped)


def _tensor(unfolder: TorchUnfolder, node: Node, name: str) -> Tensor:
    storage, offset, shape, strides, *more = node.args[:8]
    key, element, _, view = parse_reference(storage, unfolder.where)
    if type(offset) is not int:
        raise TypeError("expected an offset")
    first = view.start * element.itemsize if view else 0
    if node.kind.endswith("v3"):
        dtype = more.pop(2).name
        if dtype not in TORCH_TYPES:
            raise unsupported(unfolder.where, f"tensor {name!r}", dtype)
        element = TORCH_TYPES[dtype]
    tensor = window(unfolder.storages(key, name), name, first + offset * element.itemsize, shape, strides, element)
    return with_flags(tensor, unfolder.fields(more[2])) if len(more) > 2 else tensor


def _bare_storage(unfolder: TorchUnfolder, node: Node, name: str) -> Tensor:
    key, element, count, view = parse_reference(node, unfolder.where)
    view = range(count) if view is None else view
    return window(unfolder.storages(key, name), name, view.start * element.itemsize, (len(view),), (1,), element)


def _subclass(unfolder: Unfolder, node: Node, name: str) -> Any:
    """A tensor with a class or attributes of its own. One that only wraps others reads as its attributes."""
    rebuild, _, args, state = node.args
    inner = Node(rebuild.name, args)
    if inner.kind == node.kind:
        raise TypeError("expected a tensor")
    inner.state = state
    return unfolder.read(inner, name)


def _device(unfolder: Unfolder, node: Node, name: str) -> str:
    return ":".join(map(str, unfolder.unfold(node.args, name)))


def _refuse(kind: str, unfolder: Unfolder, node: Node, name: str) -> None:
    raise unsupported(unfolder.where, f"tensor {name!r}", kind)


_WRAPPERS = (
    "torch.Size",
    "torch.nn.parameter.Parameter",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.jit._pickle.restore_type_tag",
    *(f"torch.jit._pickle.build_{kind}list" for kind in ("int", "double", "bool", "tensor")),
)
_UNREADABLE = {
    "sparse_tensor": "sparse",
    "sparse_csr_tensor": "sparse",
    "qtensor": "quantized",
    "nested_tensor": "nested",
}

_READERS: dict[str, Reader] = {
    **STANDARD_READERS,
    **{f"torch._utils._rebuild_tensor{version}": _tensor for version in ("", "_v2", "_v3")},
    **{f"torch._utils._rebuild_{function}": partial(_refuse, kind) for function, kind in _UNREADABLE.items()},
    **dict.fromkeys(_WRAPPERS, first_argument),
    "torch._tensor._rebuild_from_type": _subclass,
    "torch._tensor._rebuild_from_type_v2": _subclass,
    "torch.device": _device,
    PERSISTENT: _bare_storage,
}
