"""Casts between the usual floats with torch's vector kernels, which are several times as fast as NumPy's."""

from typing import Any

import numpy as np
import torch

from weightport.core.dtypes import DType
from weightport.frameworks.accelerators.staging import is_plain_float_cast
from weightport.tensors import floats
from weightport.tensors.casts import Cast
from weightport.tensors.tensor import Tensor

_SERIAL_ELEMENTS = 1 << 15  # For more, torch would start a team of threads under each of ours.


def cast_by_torch(tensor: Tensor) -> Tensor:
    """A tensor with the same values and errors."""
    if not (isinstance(tensor, Cast) and is_plain_float_cast(tensor)):
        return tensor
    return _TorchCast(tensor.base, tensor.type, tensor.name, tensor.saturate)


class _TorchCast(Cast):
    __slots__ = ()

    def _convert(self, values: np.ndarray, out: np.ndarray) -> None:
        if values.flags.writeable:  # Torch warns about any other array.
            torch._foreach_copy_(_pieces(out, self.type), _pieces(values, self.base.type))
            narrower = (values, self.base.type) if self.type.name == "float32" else (out, self.type)
            if not floats.any_special(*narrower):
                return
        super()._convert(values, out)  # This knows the rules for overflows, and keeps a NaN's bits.


def _pieces(array: np.ndarray, type: DType) -> Any:
    return torch.from_numpy(array).view(getattr(torch, type.name)).split(_SERIAL_ELEMENTS)
