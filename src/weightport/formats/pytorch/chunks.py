"""The pieces in which ranks save a sharded tensor."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.formats.pytorch import zip as torch_zip
from weightport.formats.request import Request
from weightport.formats.zip.records import LOCAL_SIGNATURE
from weightport.storage.files import File
from weightport.tensors.regions import Region, Shape
from weightport.tensors.tensor import Tensor


def read_saved(file: File, request: Request) -> Any:
    """The one value that `torch.save` put in a stretch of a rank's file."""
    if file.read(0, min(file.size, len(LOCAL_SIGNATURE))) != LOCAL_SIGNATURE:
        raise FormatError(
            f"{file.name} is damaged, or was saved with SerializationFormat.SAFETENSORS, which torch's own "
            "FileSystemReader cannot read either. Save it again in the default format."
        )
    return torch_zip.read(file, request).tree(lazy=True)


class Chunk(Tensor):
    """A piece, opened when it is first needed: a large run has hundreds of thousands."""

    def __init__(self, file: File, shape: Shape, type: DType, request: Request) -> None:
        super().__init__(shape, type)
        self._file, self._request = file, request

    @cached_property
    def inputs(self) -> Sequence[Tensor]:
        found = read_saved(self._file, self._request)
        if not isinstance(found, Tensor) or (found.shape, found.type) != (self.shape, self.type):
            raise FormatError(
                f"{self._file.name} is not the {self} that the index says. They are from different saves."
            )
        return (found,)

    @property
    def grain(self) -> Shape:
        return self.inputs[0].grain

    def read(self, region: Region, out: np.ndarray) -> None:
        self.inputs[0].read(region, out)

    def _view(self, region: Region, axes: Shape) -> Tensor:
        return self.inputs[0]._view(region, axes)

    def _reshape(self, shape: Shape) -> Tensor:
        return self.inputs[0].reshape(shape)
