"""What burn's two formats share: the names of dtypes, and an id for each parameter."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError
from weightport.formats.common import cannot_hold, check_size
from weightport.storage.files import File
from weightport.tensors.derived import Elementwise, Packed
from weightport.tensors.regions import Shape
from weightport.tensors.strided import check_shape, stored
from weightport.tensors.tensor import Tensor

_IDS_KEY = "weightport.burn_ids"

_TYPES = {
    "Flex32": DTYPES["float32"],
    "BF16": DTYPES["bfloat16"],
    "Bool": DTYPES["bool"],
    **{f"F{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64)},
}
_CODES = {type.name: code for code, type in _TYPES.items()}


def tensor_at(file: File, name: str, offset: int, size: int, shape: Shape, code: Any) -> Tensor:
    """The tensor that `size` bytes hold, under burn's name for a dtype."""
    match code:
        case str() if code in _TYPES:
            check_size(shape, _TYPES[code], size, file.name, name)
            return stored(file, name, offset, shape, _TYPES[code])
        case {"QFloat": _} if size and prod(shape):
            check_shape(shape, file.name, name)
            raw = stored(file, name, offset, (size,), DTYPES["uint8"])
            return Packed(raw, shape, DType("QFloat", "packed", itemsize=size, block=prod(shape)))
        case {"Bool": "U32"}:
            words = tensor_at(file, name, offset, size, shape, "U32")
            return Elementwise(partial(np.not_equal, 0), [words], DTYPES["bool"])
        case {"Bool": "Native" | "U8"}:
            return tensor_at(file, name, offset, size, shape, "Bool")
    raise FormatError(f"{file.name}: tensor {name!r} has the unknown dtype {code!r:.80}.")


def dtype_code(name: str, tensor: Tensor, metadata: Mapping[str, str]) -> Any:
    """burn 0.21 renamed bool, and neither side reads the other's name: the metadata's `version` asks for the old."""
    if tensor.type.kind == "bool" and not metadata.get("version", "").startswith(("0.1", "0.20")):
        return {"Bool": "Native"}
    if tensor.type.name not in _CODES:
        raise cannot_hold("burn", name, tensor)
    return _CODES[tensor.type.name]


def default_id(name: str) -> int:
    """burn draws ids at random; ours follow from the name, so that equal inputs give equal files."""
    return xxh3_64_intdigest(name.encode())


def ids_as_metadata(ids: Mapping[str, int]) -> dict[str, str]:
    """Keeps a file's ids, by which burn's optimizer records find their parameters."""
    own = {name: id for name, id in ids.items() if id != default_id(name)}
    return {_IDS_KEY: msgspec.json.encode(own).decode()} if own else {}


def pop_ids(metadata: dict[str, str]) -> dict[str, int]:
    try:
        ids = msgspec.json.decode(metadata.pop(_IDS_KEY, "{}"), type=dict[str, int])
    except msgspec.DecodeError as error:
        raise FormatError(f"The metadata {_IDS_KEY!r} is malformed: {error}. Remove it.") from error
    return {name: id % (1 << 64) for name, id in ids.items()}
