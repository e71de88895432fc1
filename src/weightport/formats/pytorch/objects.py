"""Readers for the objects that torch pickles: tensors, their wrappers, and modules."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from weightport.core.dtypes import DType
from weightport.formats.pickles.graph import PERSISTENT, Node, Pickled, members
from weightport.formats.pickles.standard import STANDARD_READERS, first_argument
from weightport.formats.pickles.trees import Reader, Unfolder
from weightport.formats.pytorch.dtypes import TORCH_TYPES
from weightport.formats.pytorch.storages import (
    Storage,
    Storages,
    parse_reference,
    strided_tensor,
    unsupported,
    with_flags,
)
from weightport.tensors.extras import Opaque
from weightport.tensors.tensor import Tensor

_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_COMPILED = "torch._dynamo.eval_frame.OptimizedModule"
_REBUILD_TENSOR = "torch._utils._rebuild_tensor"
_FROM_TYPE = "torch._tensor._rebuild_from_type"


Scripted = Mapping[str, Collection[str] | None]
"""The names of each TorchScript class's parameters and buffers; None in old files, which do not mark the buffers."""


class TorchUnfolder(Unfolder):
    def __init__(self, pickled: Pickled, storages: Storages, scripted: Scripted | None = None) -> None:
        super().__init__(pickled, _READERS)
        self._storages, self._scripted = storages, scripted or {}

    def storage(self, node: Node, name: str) -> tuple[Storage, DType]:
        """The storage that a node refers to, and the type of its elements."""
        reference = parse_reference(node, self.where)
        return reference.narrow(self._storages(reference.key, name)), reference.type

    def read_unknown(self, node: Node, attributes: dict[str, Any], name: str) -> Any:
        """A module of any class reads as its state dict."""
        if node.kind in self._scripted and attributes:
            own, below = self._script_state(self._scripted[node.kind], attributes)
        elif all(type(attributes.get(part)) is Node for part in _MODULE_PARTS):
            own, below = self._own_state(attributes), self.fields(attributes["_modules"])
        elif node.kind == _COMPILED and node.args:
            own, below = {}, {"_orig_mod": node.args[0]}
        else:
            return super().read_unknown(node, attributes, name)
        state = {key: value for key, value in self.mapping(own.items(), name).items() if value is not None}
        for key, child in self.mapping(below.items(), name).items():
            if type(child) is dict:
                state.update({f"{key}.{inner}": value for inner, value in child.items()})
            elif self.holds_tensors(child):
                state[key] = child
        return state or Opaque(node.kind)

    def _script_state(self, saved: Collection[str] | None, attributes: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        """A TorchScript module's own tensors, and its submodules."""
        nodes = {key: value for key, value in attributes.items() if type(value) is Node}
        if saved is None:
            saved = {key for key, node in nodes.items() if node.kind.startswith(_REBUILD_TENSOR)}
        own = {key: node for key, node in nodes.items() if key in saved}
        return own, {key: node for key, node in nodes.items() if node.kind in self._scripted}

    def _own_state(self, attributes: dict[str, Any]) -> dict[str, Any]:
        unsaved = members(attributes.get("_non_persistent_buffers_set", ()))
        self.count_use(unsaved)
        skipped = {key for key in unsaved if type(key) is str}
        buffers = {key: value for key, value in self.fields(attributes["_buffers"]).items() if key not in skipped}
        return self.fields(attributes["_parameters"]) | buffers


def _tensor(unfolder: TorchUnfolder, node: Node, name: str) -> Tensor:
    reference, offset, shape, strides, *more = node.args[:8]
    storage, element = unfolder.storage(reference, name)
    if node.kind.endswith("v3"):
        dtype = more.pop(2).name
        if dtype not in TORCH_TYPES:
            raise unsupported(unfolder.where, f"tensor {name!r}", dtype)
        element = TORCH_TYPES[dtype]
    tensor = strided_tensor(storage, name, offset, shape, strides, element)
    return with_flags(tensor, unfolder.fields(more[2])) if len(more) > 2 else tensor


def _bare_storage(unfolder: TorchUnfolder, node: Node, name: str) -> Tensor:
    storage, element = unfolder.storage(node, name)
    return strided_tensor(storage, name, 0, (storage.size // element.itemsize,), (1,), element)


def _subclass(unfolder: Unfolder, node: Node, name: str) -> Any:
    """A tensor with a class or attributes of its own. One that only wraps others reads as its attributes."""
    rebuild, _, args, state = node.args
    if rebuild.name.startswith(_FROM_TYPE) or type(args) is not tuple:
        raise TypeError("expected a tensor")
    return unfolder.read(Node(rebuild.name, args, state=state), name)


def _graph_module(unfolder: Unfolder, node: Node, name: str) -> Any:
    return unfolder.read(Node("torch.fx.GraphModule", state=node.args[0]), name)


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
    **{f"{_REBUILD_TENSOR}{version}": _tensor for version in ("", "_v2", "_v3")},
    **{f"torch._utils._rebuild_{function}": partial(_refuse, kind) for function, kind in _UNREADABLE.items()},
    **dict.fromkeys(_WRAPPERS, first_argument),
    **dict.fromkeys((_FROM_TYPE, f"{_FROM_TYPE}_v2"), _subclass),
    "torch.fx.graph_module.reduce_graph_module": _graph_module,
    "torch.storage._load_from_bytes": _bare_storage,
    "torch.device": _device,
    PERSISTENT: _bare_storage,
}
