"""Readers for the objects of Python and NumPy that hold plain data."""

from functools import lru_cache
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_RANK
from weightport.formats.npy.records import Description
from weightport.formats.pickles.graph import DICT, ORDERED_DICT, SET, Global, Node, members
from weightport.formats.pickles.trees import Reader, Unfolder, is_key
from weightport.tensors.extras import Opaque
from weightport.tensors.strided import Stored


def first_argument(unfolder: Unfolder, node: Node, name: str) -> Any:
    """For a call that only wraps a value."""
    return unfolder.unfold(node.args[0], name)


def _dict(unfolder: Unfolder, node: Node, name: str) -> Any:
    return unfolder.mapping(node.pairs(), name)


def _set(unfolder: Unfolder, node: Node, name: str) -> Any:
    items = unfolder.sequence(members(node), name)
    if node.args:
        unfolder.count_use(node.args[0])
    return set(items) if all(map(is_key, items)) else items


def _bytes(unfolder: Unfolder, node: Node, name: str) -> bytes:
    """Protocols before 3 spell bytes as `encode(text, "latin1")`, or as `bytes()` when there are none."""
    content = unfolder.unfold(node.args[0], name) if node.args else b""
    if type(content) not in (str, bytes):
        raise TypeError("expected bytes")
    return content.encode("latin-1") if type(content) is str else content


def _complex(unfolder: Unfolder, node: Node, name: str) -> complex:
    real, imaginary = node.args
    return complex(real, imaginary)


def _path(unfolder: Unfolder, node: Node, name: str) -> str:
    flavour = PureWindowsPath if "Windows" in node.kind else PurePosixPath
    return str(flavour(*unfolder.unfold(node.args, name)))


_description = lru_cache(1024)(Description)


def _describe(dtype: Node, shape: Any, fortran_order: bool) -> Description:
    if type(shape) is not tuple or not all(type(size) is int for size in shape[: MAX_RANK + 1]):
        raise TypeError("expected a shape")
    if dtype.kind != "numpy.dtype":  # Such as StringDType.
        return Description(shape, "")
    code, order = dtype.args[0], dtype.state[1]
    if type(code) is Global:  # One of ml_dtypes' types.
        return Description(shape, "V", False, fortran_order, true_type=code.name.rpartition(".")[2])
    if type(code) is not str or len(code) > 10:
        raise TypeError("expected a dtype")
    is_structured = dtype.state[3] is not None
    return _description(shape[: MAX_RANK + 1], "" if is_structured else code, order == ">", fortran_order)


def _array(unfolder: Unfolder, description: Description, content: Any, name: str) -> Any:
    where = unfolder.where
    description.check(where, name)
    if description.is_pickled:
        return unfolder.unfold(content if description.shape else content[0], name)
    if description.type is None and not description.is_text:
        return Opaque("numpy.ndarray")
    data = unfolder.place_of(content, name)
    if data.size != description.nbytes:
        raise FormatError(f"{where} is damaged: the array {name!r} does not have the bytes that its shape needs.")
    if description.type is None:
        unfolder.text_budget.spend(description)
        return description.text(data.read(), where, name)
    return description.tensor(data.file, data.offset)


def _reconstructed_array(unfolder: Unfolder, node: Node, name: str) -> Any:
    _, shape, dtype, fortran_order, content = node.state
    return _array(unfolder, _describe(dtype, shape, fortran_order is True), content, name)


def _buffer_array(unfolder: Unfolder, node: Node, name: str) -> Any:
    content, dtype, shape, order, *axes = node.args
    array = _array(unfolder, _describe(dtype, shape, order == "F"), content, name)
    return array.transpose(unfolder.unfold(axes[0], name)) if order == "K" else array


def _jax_array(unfolder: Unfolder, node: Node, name: str) -> Any:
    return _reconstructed_array(unfolder, Node(node.kind, state=node.args[2]), name)


def _scalar(unfolder: Unfolder, node: Node, name: str) -> Any:
    """A NumPy scalar is a number like any other, not a tensor."""
    dtype, content = node.args
    value = _array(unfolder, _describe(dtype, (), False), content, name)
    if not isinstance(value, Stored):
        return value
    # Far quicker than reading it as a tensor, which matters for a long history of losses.
    number = np.frombuffer(value.file.read(value.offset, value.nbytes), value.dtype)
    return (number.byteswap() if value.big_endian else number).item()


def _dtype(unfolder: Unfolder, node: Node, name: str) -> Opaque:
    description = _describe(node, (), False)
    return Opaque(f"numpy.{description.type or 'dtype'}")


_NUMPY = {
    "multiarray._reconstruct": _reconstructed_array,
    "numeric._frombuffer": _buffer_array,
    "multiarray.scalar": _scalar,
}
_PATHS = ("PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")

STANDARD_READERS: dict[str, Reader] = {
    **dict.fromkeys((DICT, ORDERED_DICT, "collections.defaultdict"), _dict),
    **dict.fromkeys((SET, "builtins.frozenset"), _set),
    **dict.fromkeys(("_codecs.encode", "builtins.bytes", "builtins.bytearray"), _bytes),
    **{f"{module}.{name}": _path for module in ("pathlib", "pathlib._local") for name in _PATHS},
    **{f"numpy.{core}.{name}": reader for core in ("core", "_core") for name, reader in _NUMPY.items()},
    "builtins.complex": _complex,
    "collections.Counter": first_argument,
    "jax._src.array._reconstruct_array": _jax_array,
    "numpy.dtype": _dtype,
}
