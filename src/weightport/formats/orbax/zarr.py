"""zarr arrays as Orbax and T5X write them: version 2, or version 3 with shards; plain, zstd or gzip."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product
from math import prod
from posixpath import join
from typing import Any

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import ChecksumError, FormatError, WeightportError
from weightport.core.limits import MAX_TENSORS, check_limit
from weightport.formats.binary.crc32c import crc32c
from weightport.formats.orbax.chunks import Chunk, ChunkFile
from weightport.formats.orbax.stores import Store
from weightport.storage.files import File, Window
from weightport.tensors.derived import concat, zeros
from weightport.tensors.regions import Shape
from weightport.tensors.strided import check_shape
from weightport.tensors.tensor import Tensor

_MAX_DESCRIPTION_BYTES = 1 << 20
_ABSENT = (1 << 64) - 1


@dataclass(frozen=True)
class _Array:
    shape: Shape
    type: DType
    cell: Shape
    """What one key holds."""
    chunk: Shape | None
    """If that is a shard, the chunks in it."""
    key: Callable[[Shape], str]
    compression: str | None
    big_endian: bool
    may_omit_zeros: bool


class Arrays:
    """The arrays of a store.

    `stores_zeros` says that the writer stored every chunk. An older Orbax left out those of only zeros, which makes
    them look like lost ones. So unless `verify` is off, only a checksummed index may say that a chunk is zeros.
    """

    def __init__(self, store: Store, stores_zeros: bool, verify: bool) -> None:
        self._store, self._stores_zeros, self._verify = store, stores_zeros, verify

    def tensor(self, name: str) -> Tensor:
        array = self._describe(name)
        if not prod(array.shape) or self._was_saved_as_zeros(name, array):
            return zeros(array.shape, array.type)
        return _tiled(array.shape, array.cell, partial(self._cell, name, array))

    def _was_saved_as_zeros(self, name: str, array: _Array) -> bool:
        """No copy can drop keys from an OCDBT index. A host's share that never reached it would be only a part."""
        if self._stores_zeros or not array.may_omit_zeros or self._store.index is None:
            return False
        cells = product(*map(range, _grid(array.shape, array.cell)))
        return not any(join(name, array.key(position)) in self._store for position in cells)

    def _describe(self, name: str) -> _Array:
        where = self._store.folder
        key = next((key for key in _DESCRIPTIONS if join(name, key) in self._store), None)
        if key is None:
            raise FormatError(f"{where} lacks the array {name!r} that its tree lists. Copy the whole folder again.")
        file = self._store.opener(join(name, key))()
        check_limit(file.size, _MAX_DESCRIPTION_BYTES, "bytes of JSON", file.name)
        try:
            array = _DESCRIPTIONS[key](json.loads(file.read(0, file.size)))
            for shape in (array.shape, array.cell, array.chunk or array.cell):
                if len(shape) != len(array.shape) or not all(type(size) is int for size in shape):
                    raise ValueError(f"the shape {shape}")
                check_shape(shape, str(where), name)
            for tile in (array.cell, array.chunk or array.cell):
                check_limit(prod(_grid(array.shape, tile)), MAX_TENSORS, "chunks", file.name)
        except WeightportError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError, RecursionError) as error:
            raise FormatError(f"{where}: the array {name!r} is damaged, or not as Orbax writes: {error}.") from error
        return array

    def _cell(self, name: str, array: _Array, position: Shape) -> Tensor:
        key = join(name, array.key(position))
        if key not in self._store:
            return self._absent(key, array, array.cell, is_listed_as_empty=False)
        if array.chunk is None:
            return self._chunk(key, array, array.cell, self._store.opener(key))
        places = self._shard_index(key, _grid(array.cell, array.chunk))
        return _tiled(array.cell, array.chunk, lambda inner: self._shard_chunk(key, array, *places[inner]))

    def _shard_index(self, key: str, grid: Shape) -> dict[Shape, tuple[int, int]]:
        file = self._store.opener(key)()
        check_limit(prod(grid), MAX_TENSORS, "chunks", file.name)
        size = 16 * prod(grid) + 4
        index = file.read(max(0, file.size - size), size)
        if crc32c(memoryview(index)[:-4]) != int.from_bytes(index[-4:], "little"):
            raise ChecksumError(f"{file.name}: checksum mismatch: it is truncated or damaged. Copy the folder again.")
        return dict(zip(product(*map(range, grid)), struct.iter_unpack("<QQ", index[:-4]), strict=True))

    def _shard_chunk(self, key: str, array: _Array, offset: int, size: int) -> Tensor:
        shape = array.chunk or ()
        if offset == _ABSENT:
            return self._absent(key, array, shape, is_listed_as_empty=True)
        return self._chunk(key, array, shape, partial(_open_part, self._store.opener(key), offset, size))

    def _chunk(self, key: str, array: _Array, shape: Shape, open_stored: Callable[[], File]) -> Tensor:
        size = prod(shape) * array.type.itemsize
        file = ChunkFile(open_stored, size, f"{self._store.folder} ({key})", array.compression)
        return Chunk(file, 0, shape, array.type, big_endian=array.big_endian)

    def _absent(self, key: str, array: _Array, shape: Shape, is_listed_as_empty: bool) -> Tensor:
        message = f"{self._store.folder} lacks the chunk {key!r}. The save did not finish, or the copy is incomplete."
        if self._stores_zeros or not array.may_omit_zeros:
            raise FormatError(message)
        if self._verify and not is_listed_as_empty:
            raise FormatError(
                f"{message} The old Orbax that saved it also left out chunks of only zeros: if the folder is whole, "
                "verify=False (--no-verify) reads them as zeros."
            )
        return zeros(shape, array.type)


def _open_part(open_shard: Callable[[], File], offset: int, size: int) -> File:
    shard = open_shard()
    return Window(shard, offset, size, shard.name)


def _grid(shape: Shape, tile: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, tile, strict=True))


def _tiled(shape: Shape, tile: Shape, tile_at: Callable[[Shape], Tensor], position: Shape = ()) -> Tensor:
    """A tensor made of a grid of equal tiles; those at the far edges overhang."""
    axis = len(position)
    if axis == len(shape):
        left = (size - index * step for size, index, step in zip(shape, position, tile, strict=True))
        return tile_at(position)[tuple(map(slice, left))]
    parts = [_tiled(shape, tile, tile_at, (*position, index)) for index in range(_grid(shape, tile)[axis])]
    return concat(parts, axis)


def _describe_v2(zarray: Any) -> _Array:
    compressor = (zarray["compressor"] or {}).get("id")
    if zarray["order"] != "C" or zarray.get("filters") or compressor not in (None, "zstd", "gzip"):
        raise ValueError(f"order {zarray['order']}, filters {zarray.get('filters')}, compressor {compressor}")
    code, separator = zarray["dtype"], zarray.get("dimension_separator", ".")
    return _Array(
        shape=tuple(zarray["shape"]),
        type=DTYPES[code if code in DTYPES else np.dtype(code[1] + str(int(code[2:]))).name],
        cell=tuple(zarray["chunks"]),
        chunk=None,
        key=lambda position: separator.join(map(str, position)) or "0",
        compression=compressor,
        big_endian=code.startswith(">"),
        may_omit_zeros=zarray["fill_value"] == 0,  # With none, every chunk is written.
    )


def _describe_v3(description: Any) -> _Array:
    codecs, chunk = description["codecs"], None
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        index = (sharding.get("index_location", "end"), *(codec["name"] for codec in sharding["index_codecs"]))
        if index != ("end", "bytes", "crc32c"):
            raise ValueError(f"the shard index {index}")
        codecs, chunk = sharding["codecs"], tuple(sharding["chunk_shape"])
    names, keys = [codec["name"] for codec in codecs], description["chunk_key_encoding"]
    if names not in (["bytes"], ["bytes", "zstd"]) or keys["name"] != "default":
        raise ValueError(f"codecs {names}, keys {keys['name']}")
    separator = keys.get("configuration", {}).get("separator", "/")
    return _Array(
        shape=tuple(description["shape"]),
        type=DTYPES[description["data_type"]],
        cell=tuple(description["chunk_grid"]["configuration"]["chunk_shape"]),
        chunk=chunk,
        key=lambda position: separator.join(["c", *map(str, position)]),
        compression="zstd" if "zstd" in names else None,
        big_endian=codecs[0].get("configuration", {}).get("endian") == "big",
        may_omit_zeros=description["fill_value"] in (0, [0, 0]),
    )


_DESCRIPTIONS = {".zarray": _describe_v2, "zarr.json": _describe_v3}
