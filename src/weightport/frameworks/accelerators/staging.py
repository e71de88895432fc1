"""Splits the making of a tensor between the host, which only reads, and the device, which transposes and casts."""

from dataclasses import dataclass

from weightport.tensors.casts import Cast
from weightport.tensors.regions import Shape
from weightport.tensors.strided import InMemory, Stored
from weightport.tensors.tensor import Tensor

_PLAIN_FLOATS = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Staged:
    """`tensor.transpose(order)` is `source` as `tensor.type`."""

    tensor: Tensor
    source: Tensor
    order: Shape

    @classmethod
    def of(cls, tensor: Tensor) -> "Staged":
        source = tensor.base if isinstance(tensor, Cast) and is_plain_float_cast(tensor) else tensor
        order = _storage_order(source)
        return cls(tensor, source.transpose(order), order)

    @classmethod
    def on_host(cls, tensor: Tensor) -> "Staged":
        return cls(tensor, tensor, tuple(range(tensor.ndim)))

    @property
    def may_overflow(self) -> bool:
        """If so, a device that finds an infinity in its result leaves the tensor to the host, which knows the rules."""
        return self.tensor.type != self.source.type and self.tensor.type.name != "float32"


def is_plain_float_cast(tensor: Cast) -> bool:
    """Whether any framework rounds as we do, and shows an overflow as infinity."""
    return tensor.base.type.name in _PLAIN_FLOATS and tensor.type.name in _PLAIN_FLOATS


def _storage_order(tensor: Tensor) -> Shape:
    """The axes from the one whose neighbours lie farthest apart to the one whose neighbours lie closest."""
    strides = (
        tensor.strides if isinstance(tensor, Stored) else tensor.array.strides if isinstance(tensor, InMemory) else None
    )
    axes = range(tensor.ndim)
    return tuple(axes if strides is None else sorted(axes, key=lambda axis: -abs(strides[axis])))
