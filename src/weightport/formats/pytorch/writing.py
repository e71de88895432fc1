"""Writing what `torch.load(weights_only=True, mmap=True)` accepts: protocol 2, a few opcodes, no classes of ours."""

import pickle
import struct
from collections.abc import Hashable, Iterable, Mapping
from functools import lru_cache
from math import prod
from pathlib import PurePath
from typing import Any

import numpy as np

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_DEPTH, check_limit
from weightport.core.trees import TreePath, name_of
from weightport.engine.layout import Layout
from weightport.formats.common import cannot_hold
from weightport.formats.pytorch.dtypes import STORAGE_TYPES, TORCH_TYPES, UNTYPED_STORAGE
from weightport.formats.zip.writing import NewMember, zip_layout
from weightport.tensors.casts import Cast
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Opaque
from weightport.tensors.regions import Shape, row_major_strides
from weightport.tensors.strided import Stored
from weightport.tensors.tensor import Tensor

_TOP = "archive/"
_STORAGE_CLASSES = {type: name for name, type in STORAGE_TYPES.items()}
_DTYPE_NAMES = {type: name for name, type in TORCH_TYPES.items()}
_BATCH = 1000  # Items added at once, as Python's own pickler does; it bounds a reader's stack.


def torch_layout(checkpoint: Checkpoint) -> Layout:
    # Names that came without a tree stay flat, which is what `load_state_dict` takes.
    is_tree = checkpoint.paths is not None and checkpoint.keys() <= checkpoint.paths.keys()
    tree = checkpoint.tree(lazy=True) if is_tree else {**checkpoint, **checkpoint.extras}
    pickler = _Pickler()
    pickler.add(tree, ())
    members = [
        NewMember(f"{_TOP}data.pkl", b"".join([pickle.PROTO, b"\2", *pickler.parts, pickle.STOP])),
        NewMember(f"{_TOP}byteorder", b"little"),
        *(NewMember(f"{_TOP}data/{key}", tensor=tensor) for key, tensor in pickler.storages.values()),
        NewMember(f"{_TOP}version", b"3\n"),
    ]
    return zip_layout(members, checkpoint.metadata)


class _Pickler:
    """Python's pickler would import torch to name its functions."""

    def __init__(self) -> None:
        self.parts: list[bytes] = []
        self.storages: dict[Hashable, tuple[int, Tensor]] = {}

    def add(self, value: Any, path: TreePath) -> None:
        if isinstance(value, Tensor):
            self._add_tensor(value, path)
        elif isinstance(value, np.generic | np.ndarray):
            self.add(value.tolist(), path)
        elif isinstance(value, Mapping):
            self._add_items(pickle.EMPTY_DICT, value.items(), pickle.SETITEMS, path)
        elif isinstance(value, list):
            self._add_items(pickle.EMPTY_LIST, enumerate(value), pickle.APPENDS, path)
        elif isinstance(value, tuple):
            self.parts.append(pickle.MARK)
            for position, item in enumerate(value):
                self.add(item, (*path, position))
            self.parts.append(pickle.TUPLE)
        elif isinstance(value, set | frozenset):
            self.parts.append(_global("builtins.set"))
            self.add(list(value), path)
            self.parts.append(pickle.TUPLE1 + pickle.REDUCE)
        else:
            self.parts.append(_scalar(value) or _refuse(value, path))

    def _add_items(self, empty: bytes, items: Iterable[tuple[Any, Any]], fill: bytes, path: TreePath) -> None:
        check_limit(len(path), MAX_DEPTH, "levels of nesting", "the tree")
        self.parts.append(empty + pickle.MARK)
        for count, (key, value) in enumerate(items, 1):
            if type(key) is str:
                self.parts.append(_text(key))
            elif fill == pickle.SETITEMS:
                self.add(key, path)
            self.add(value, (*path, key))
            if count % _BATCH == 0:
                self.parts.append(fill + pickle.MARK)
        self.parts.append(fill)

    def _add_tensor(self, tensor: Tensor, path: TreePath) -> None:
        shape, block = tensor.shape, tensor.type.block
        if tensor.type not in _DTYPE_NAMES or (block > 1 and (not shape or shape[-1] % block)):
            raise cannot_hold("A torch file", name_of(path), tensor)
        key, _ = self.storages.setdefault(_identity(tensor), (len(self.storages), tensor))
        before, after = _around_key(shape, tensor.type)
        self.parts += (before, _text(str(key)), after)


@lru_cache(1024)
def _around_key(shape: Shape, type: DType) -> tuple[bytes, bytes]:
    """The pickle of a row-major tensor that fills its storage: the parts before and after the storage's key."""
    if type.block > 1:
        shape = (*shape[:-1], shape[-1] // type.block)
    is_typed = type in _STORAGE_CLASSES
    before = (
        _global(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}"),
        pickle.MARK + pickle.MARK + _text("storage") + _global(_STORAGE_CLASSES.get(type, UNTYPED_STORAGE)),
    )
    after = (
        _text("cpu") + _integer(prod(shape) * (1 if is_typed else type.itemsize)) + pickle.TUPLE + pickle.BINPERSID,
        _integer(0) + _sizes(shape) + _sizes(row_major_strides(tuple(max(size, 1) for size in shape))),
        pickle.NEWFALSE + _call("collections.OrderedDict"),  # No gradient, no hooks.
        b"" if is_typed else _global(_DTYPE_NAMES[type]),
        pickle.TUPLE + pickle.REDUCE,
    )
    return b"".join(before), b"".join(after)


def _scalar(value: Any) -> bytes | None:
    match value:
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() if value.bit_length() < 8 * 255:
            return _integer(value)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case complex():
            return _call("builtins.complex", value.real, value.imag)
        case str():
            return _text(value)
        case PurePath():
            return _text(str(value))
        case bytes() | bytearray():
            return _call("_codecs.encode", value.decode("latin-1"), "latin1")
        case Opaque():  # torch's safe mode admits no stand-in class, so only the name can be kept.
            return _text(f"<{value.kind}>")
    return None


def _integer(value: int) -> bytes:
    if 0 <= value <= 0xFF:
        return pickle.BININT1 + bytes([value])
    if value.bit_length() < 32:
        return pickle.BININT + value.to_bytes(4, "little", signed=True)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return pickle.LONG1 + bytes([len(data)]) + data


def _identity(tensor: Tensor) -> Hashable:
    """Equal for tied weights, which share one storage, as they do when torch saves them."""
    if type(tensor) is Stored:
        return tensor.file, tensor.offset, tensor.shape, tensor.strides, tensor.type.name
    if type(tensor) is Cast:
        return _identity(tensor.base), tensor.type.name, tensor.saturate
    return tensor


def _text(value: str) -> bytes:
    data = value.encode(errors="surrogatepass")
    return pickle.BINUNICODE + len(data).to_bytes(4, "little") + data


def _sizes(sizes: Shape) -> bytes:
    return pickle.MARK + b"".join(_integer(int(size)) for size in sizes) + pickle.TUPLE


def _global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def _call(name: str, *args: float | str) -> bytes:
    return _global(name) + pickle.MARK + b"".join(_scalar(arg) or b"" for arg in args) + pickle.TUPLE + pickle.REDUCE


def _refuse(value: Any, path: TreePath) -> bytes:
    raise FormatError(
        f"{name_of(path)!r} is a {type(value).__name__}, which torch's safe mode would not load. "
        "Leave it out, or turn it into arrays, numbers, text and containers of those."
    )
