"""The pieces in which ranks save a sharded tensor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from weightport import formats
from weightport.core.dtypes import DType
from weightport.core.errors import FormatError
from weightport.formats import safetensors
from weightport.formats.pytorch import zip as torch_zip
from weightport.formats.request import Request
from weightport.formats.zip.records import LOCAL_SIGNATURE
from weightport.storage.files import File, Window
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.regions import Region, Shape
from weightport.tensors.tensor import Tensor


class RankFile:
    """What one rank wrote: a torch zip file for each value, or all its tensors as one safetensors file."""

    def __init__(self, file: File, request: Request) -> None:
        self.file, self._request = file, request
        self._safetensors: dict[int, Checkpoint] = {}

    def value(self, name: str, offset: int, length: int) -> Any:
        file, where = self.file, f"{self.file.name} (at {name!r})"
        head = bytes(file.read(offset, min(16, file.size - offset)))
        if head.startswith(LOCAL_SIGNATURE):
            return torch_zip.read(Window(file, offset, length, where), self._request).tree(lazy=True)
        if not formats.starts_as("safetensors", head):
            raise FormatError(f"{where} is damaged: it is not what the index says. Get a fresh copy.")
        if offset not in self._safetensors:
            rest = Window(file, offset, file.size - offset, file.name)
            self._safetensors[offset] = safetensors.read(rest, self._request)
        return self._safetensors[offset].get(name)


class Chunk(Tensor):
    """A piece, opened when it is first needed: a large run has hundreds of thousands."""

    def __init__(self, open: Callable[[], Any], shape: Shape, type: DType, where: str) -> None:
        super().__init__(shape, type)
        self._open, self._where = open, where

    @cached_property
    def inputs(self) -> Sequence[Tensor]:
        found = self._open()
        if not isinstance(found, Tensor) or (found.shape, found.type) != (self.shape, self.type):
            raise FormatError(f"{self._where} is not the {self} that the index says. They are from different saves.")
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
