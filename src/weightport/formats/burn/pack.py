"""burnpack (`.bpk`): a short header, a CBOR index, then the tensors."""

from struct import Struct
from types import ModuleType
from typing import Annotated, Any

import msgspec

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from weightport.core.optional import require
from weightport.engine.layout import Layout
from weightport.formats.burn import parameters
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.skeleton import with_skeleton

_MAGIC = b"NRUB"
_VERSION = 1
_HEADER = Struct("<4sHI")
_ALIGNMENT = 256
_UNKNOWN = "unknown"  # A file that states no convention is burn's own, and so has burn's layouts.
# What burn itself refuses to load.
_MAX_TENSORS, _MAX_TENSOR_BYTES, _MAX_FILE_BYTES = 100_000, 10 << 30, 100 << 30

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: Any
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]
    param_id: _Count | None = None


class _Index(msgspec.Struct):
    tensors: dict[str, _Entry]
    metadata: dict[str, str] = {}
    scalars: dict[str, Any] = {}


def _cbor() -> ModuleType:
    return require("cbor2", extra="burn", purpose="burn's .bpk format")


def read(file: File, request: Request) -> Checkpoint:
    _, version, length = _HEADER.unpack(file.read(0, _HEADER.size))
    if version > _VERSION:
        raise FormatError(f"{file.name} is burnpack version {version}; we read version {_VERSION}. Upgrade weightport.")
    check_limit(length, MAX_HEADER_BYTES, "bytes of header", file.name)
    index = _parse(bytes(file.read(_HEADER.size, length)), file.name)
    start = _data_start(index, _HEADER.size + length, file)
    tensors = {}
    for name, entry in index.tensors.items():
        begin, end = entry.data_offsets
        tensors[name] = parameters.tensor_at(file, name, start + begin, end - begin, entry.shape, entry.dtype)
    ids = {name: entry.param_id for name, entry in index.tensors.items() if entry.param_id is not None}
    metadata = {CONVENTION_KEY: "burn", **index.metadata, **parameters.ids_as_metadata(ids)}
    if metadata[CONVENTION_KEY] == _UNKNOWN:
        del metadata[CONVENTION_KEY]
    if metadata.get("format") == "burnpack":  # It would be untrue of whatever this is converted to.
        del metadata["format"]
    scalars = Extras({name: _untagged(value) for name, value in index.scalars.items() if name not in tensors})
    return Checkpoint(tensors, "burn", metadata, scalars)


def _parse(data: bytes, where: str) -> _Index:
    check_limit(data.count(b"data_offsets"), MAX_TENSORS, "tensors", where)
    cbor = _cbor()
    try:
        decoded = cbor.loads(data, max_depth=10, value_sharing=False, strict_hashable_types=True)
        return msgspec.convert(decoded, _Index)
    except (cbor.CBORError, msgspec.ValidationError) as error:
        raise FormatError(f"{where} is damaged: its burnpack index is malformed: {error}.") from error


def _untagged(scalar: Any) -> Any:
    """serde writes a Rust enum as `{variant: value}`."""
    return next(iter(scalar.values())) if isinstance(scalar, dict) and len(scalar) == 1 else scalar


def _data_start(index: _Index, index_end: int, file: File) -> int:
    """burn 0.19 pads nothing and later versions align, under one version number: the file's size tells which."""
    spans = sorted(entry.data_offsets for entry in index.tensors.values())
    size = max((end for _, end in spans), default=0)
    tight = sum(end - begin for begin, end in spans) == size
    # Without this, an aligned file that lost just its padding's length would be read at the wrong place.
    may_be_old = index.metadata.get("version", "0.19").startswith("0.19") and CONVENTION_KEY not in index.metadata
    if tight and index_end + size == file.size and (may_be_old or not size):
        return index_end
    start = _aligned(index_end)
    file.require(start, size, "its index says that it")
    if start + size < file.size:
        raise FormatError(f"{file.name} is damaged: {file.size - start - size:,} bytes follow its last tensor.")
    return start


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT


def layout(checkpoint: Checkpoint) -> Layout:
    metadata = {"format": "burnpack", CONVENTION_KEY: _UNKNOWN, **with_skeleton(checkpoint)}
    ids = parameters.pop_ids(metadata)
    entries, begins, end = {}, [], 0
    for name, tensor in checkpoint.items():
        _check_fits(tensor.nbytes, _MAX_TENSOR_BYTES, f"bytes in {name!r}")
        begins.append(_aligned(end))
        end = begins[-1] + tensor.nbytes
        entries[name] = {
            "dtype": parameters.dtype_code(name, tensor, metadata),
            "shape": tensor.shape,
            "data_offsets": (begins[-1], end),
            **({"param_id": ids[name]} if name in ids else {}),
        }
    index = _cbor().dumps({"tensors": dict(sorted(entries.items())), "metadata": metadata})
    start = _aligned(_HEADER.size + len(index))
    _check_fits(len(entries), _MAX_TENSORS, "tensors")
    _check_fits(len(index), MAX_HEADER_BYTES, "bytes of index")
    _check_fits(start + end, _MAX_FILE_BYTES, "bytes in a file")
    head = _HEADER.pack(_MAGIC, _VERSION, len(index)) + index
    return Layout(start + end, list(checkpoint.values()), [start + begin for begin in begins], lambda _: [(0, head)])


def _check_fits(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise FormatError(
            f"burn loads at most {limit:,} {what}, not {amount:,}. Write safetensors, which it reads too."
        )
