"""What several formats say and check in the same way."""

import json
from contextlib import ExitStack, closing
from math import prod
from typing import Any

import numpy as np

from weightport.core.dtypes import DType
from weightport.core.errors import FormatError, NotFoundError
from weightport.storage.files import File
from weightport.storage.locations import Location
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor


def check_size(shape: Shape, type: DType, size: int, where: str, name: str) -> None:
    """Refuse a tensor whose stored bytes are not as many as its shape needs."""
    if prod(shape) * type.itemsize != size * type.block:
        raise FormatError(f"{where} is damaged: tensor {name!r} is {type} {list(shape)} but has {size:,} bytes.")


def cannot_hold(format: str, name: str, tensor: Tensor) -> FormatError:
    advice = "Open the source with dequantize=True (--dequantize)." if tensor.raw is not tensor else "Cast it first."
    return FormatError(f"{format} cannot hold {name!r}, which is {tensor.type}. {advice}")


def named_file(folder: Location, name: str, owner: object) -> Location:
    """The file in `folder` that `owner`, an index or a model, calls `name`.

    A name that worked on Windows or macOS may have backslashes, or another letter case than its file's.
    """
    for path in (name, name.replace("\\", "/")):
        if (folder / path).is_file():
            return folder / path
    alike = [other for other in folder.names() if other.casefold() == name.casefold()] if folder.is_folder() else []
    if len(alike) == 1 and (folder / alike[0]).is_file():
        return folder / alike[0]
    raise NotFoundError(f"{owner} needs the file {name!r}, which is missing from {folder}. Fetch every file.")


def open_named(folder: Location, owner: object, opened: ExitStack, name: str) -> File:
    """Open a `named_file`, to be closed by `opened`."""
    return opened.enter_context(closing(named_file(folder, name, owner).open()))


def attribute_text(value: Any) -> str:
    """An HDF5 or NetCDF attribute as metadata: text as it is, numbers and lists as JSON."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, bytes):
        return value.rstrip(b"\0").decode(errors="backslashreplace")
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return json.dumps(value, default=lambda item: attribute_text(item if isinstance(item, bytes) else str(item)))
