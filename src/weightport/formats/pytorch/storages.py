"""A torch tensor is a strided window on a storage, which lies outside the pickle."""

from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from math import prod
from operator import index
from typing import Any, NamedTuple

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_RANK, check_limit
from weightport.formats.pickles.graph import PERSISTENT, Node
from weightport.formats.pytorch.dtypes import STORAGE_TYPES, UNTYPED_STORAGE
from weightport.storage.checksums import Checksum
from weightport.storage.files import File
from weightport.tensors.derived import Elementwise, Packed
from weightport.tensors.regions import Shape, reach, row_major_strides
from weightport.tensors.strided import Stored
from weightport.tensors.tensor import Tensor

_MAX_EXPANDED_BYTES = 1 << 34  # With a stride of 0, four stored bytes can claim to fill any disk.
_MAX_ELEMENTS = 1 << 58
_ELEMENT_TYPES = {
    **STORAGE_TYPES,
    **{name.replace("torch.", "torch.cuda."): type for name, type in STORAGE_TYPES.items()},
    **dict.fromkeys((UNTYPED_STORAGE, "torch.storage._UntypedStorage"), DTYPES["uint8"]),
}


class Storage(NamedTuple):
    file: File
    start: int
    size: int
    checksum: Checksum | None = None
    big_endian: bool = False


class Reference(NamedTuple):
    """How a pickle names a storage. Old files may take only `view`, a range of its elements."""

    key: str
    type: DType
    length: int
    view: range | None

    def narrow(self, storage: Storage) -> Storage:
        if self.view is None:
            return storage
        skipped, size = self.view.start * self.type.itemsize, len(self.view) * self.type.itemsize
        if not 0 <= skipped <= storage.size - size:
            raise ValueError("a view lies outside its storage")
        return storage._replace(start=storage.start + skipped, size=size)


Storages = Callable[[str, str], Storage]
"""Finds the storage with a key, for the tensor with a name."""


def parse_reference(node: Node, where: str) -> Reference:
    tag, storage_class, key, _, count, *rest = node.args[:6]
    if node.kind != PERSISTENT or tag != "storage" or type(key) is not str or type(count) is not int:
        raise TypeError("expected a storage")
    element = _ELEMENT_TYPES.get(storage_class.name)
    if element is None:
        raise unsupported(where, "a tensor", "quantized" if _is_quantized(node) else storage_class.name)
    if not rest or rest[0] is None:
        return Reference(key, element, count, None)
    _, first, length = rest[0]
    return Reference(key, element, count, range(first, index(first) + index(length)))


def refuse_quantized(references: Iterable[Node], where: str) -> None:
    """A quantized module keeps its weights outside its parameters, where reading it as a state dict would miss them."""
    if any(map(_is_quantized, references)):
        raise unsupported(where, "a tensor", "quantized")


def _is_quantized(reference: Node) -> bool:
    return len(reference.args) > 1 and getattr(reference.args[1], "name", "").startswith("torch.Q")


def unsupported(where: str, tensor: str, kind: str) -> FormatError:
    fix = {"sparse": ".to_dense()", "quantized": ".dequantize()", "nested": ".unbind()"}.get(kind, ".to(torch.float32)")
    return FormatError(f"{where}: {tensor} is {kind}, which weightport cannot read. In torch, save its {fix} instead.")


def strided_tensor(storage: Storage, name: str, offset: Any, shape: Any, strides: Any, type: DType) -> Tensor:
    """A tensor in a storage, as a pickle describes it: `offset` and `strides` count elements."""
    where, first = storage.file.name, index(offset) * type.itemsize
    if not _are_sizes(shape, strides):
        raise TypeError("expected a shape and its strides")
    span, byte_strides = _geometry(shape, strides, type.itemsize)
    if span and not 0 <= first <= storage.size - span:
        raise FormatError(
            f"{where} is damaged: tensor {name!r} needs bytes {first:,} to {first + span:,} of a storage that has "
            f"{storage.size:,}. Get a fresh copy."
        )
    if byte_strides:
        check_limit(prod(shape) * type.itemsize - span, _MAX_EXPANDED_BYTES, f"repeated bytes in {name!r}", where)
    element = DTYPES["uint8"] if type.kind == "packed" else type
    tensor = Stored(storage.file, storage.start + first, shape, element, byte_strides, *storage[3:])
    if type.kind == "packed":
        return Packed(tensor, (*shape[:-1], type.block * (shape[-1] if shape else 1)), type)
    return tensor


def _are_sizes(shape: Any, strides: Any) -> bool:
    is_paired = type(shape) is type(strides) is tuple and len(shape) == len(strides) <= MAX_RANK
    return is_paired and {int}.issuperset(map(type, shape + strides))


@lru_cache(1024)
def _geometry(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, Shape | None]:
    """The bytes that a tensor spans, and its strides in bytes unless it is row-major."""
    if not all(0 <= number <= _MAX_ELEMENTS for number in (*shape, *strides, prod(filter(None, shape)))):
        raise ValueError("no array has such a shape or strides")
    if 0 in shape:
        return 0, None
    plain = row_major_strides(shape, itemsize)
    # An axis of size 1 may have any stride.
    actual = tuple(p if size == 1 else s * itemsize for size, s, p in zip(shape, strides, plain, strict=True))
    return reach(shape, actual) + itemsize, None if actual == plain else actual


def with_flags(tensor: Tensor, flags: dict[str, Any]) -> Tensor:
    """torch conjugates and negates lazily, and saves the flags with the untouched values."""
    if flags.get("conj") and tensor.type.kind == "complex":
        tensor = Elementwise(np.conjugate, [tensor], tensor.type)
    if flags.get("neg"):
        if tensor.type.kind in ("bool", "packed"):
            raise TypeError(f"{tensor.type} has no sign")
        sign_bit = 1 << 8 * tensor.type.itemsize - 1
        negate = np.negative if tensor.type.is_native else partial(np.bitwise_xor, sign_bit)
        tensor = Elementwise(negate, [tensor], tensor.type)
    return tensor
