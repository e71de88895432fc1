"""safetensors: a JSON header, then the tensors back to back. Ours add checksums (see docs/stored-formats.md)."""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from math import prod
from typing import Annotated

import msgspec

from weightport.core.dtypes import DTYPES, PACKED_FLOAT4, DType
from weightport.core.errors import ChecksumError, FormatError
from weightport.core.limits import MAX_HEADER_BYTES, MAX_RANK, MAX_TENSORS, check_limit
from weightport.engine.layout import Layout
from weightport.formats.common import cannot_hold, check_size
from weightport.formats.request import Request
from weightport.storage.checksums import ChunkChecksum, chunk_count, xxh3
from weightport.storage.files import File
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.derived import Packed
from weightport.tensors.skeleton import with_skeleton
from weightport.tensors.strided import Stored, check_shape
from weightport.tensors.tensor import Tensor

_TYPES = {
    "BOOL": DTYPES["bool"],
    "BF16": DTYPES["bfloat16"],
    "C64": DTYPES["complex64"],
    **{f"F{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    **{f"I{bits}": DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64)},
    "F8_E4M3": DTYPES["float8_e4m3fn"],
    "F8_E5M2": DTYPES["float8_e5m2"],
    "F8_E8M0": DTYPES["float8_e8m0fnu"],
    "F8_E4M3FNUZ": DTYPES["float8_e4m3fnuz"],
    "F8_E5M2FNUZ": DTYPES["float8_e5m2fnuz"],
    "F4": PACKED_FLOAT4,
    "F6_E2M3": DType("F6_E2M3", "packed", itemsize=3, block=4),
    "F6_E3M2": DType("F6_E3M2", "packed", itemsize=3, block=4),
}
_CODES = {type.name: code for code, type in _TYPES.items()}

_METADATA = "__metadata__"
_HEADER_KEY, _CHECKSUMS_KEY = "weightport.header", "weightport.checksums"
_SCHEME = "xxh3-1:"
# The space marks a header as ours. A tool that rewrites the tensors and copies the metadata drops it, and with it
# the claim of checksums that no longer hold. No flipped bit can: it would break the JSON.
_MARK = b'{"__metadata__" :'
_OPENING = _MARK + b'{"weightport.header":"'
_DIGITS = 16
_ALIGNMENT = 64

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: Annotated[tuple[_Count, ...], msgspec.Meta(max_length=MAX_RANK)]
    data_offsets: tuple[_Count, _Count]


def read(file: File, request: Request) -> Checkpoint:
    length = int.from_bytes(file.read(0, 8), "little")
    check_limit(length, MAX_HEADER_BYTES, "bytes of header", file.name)
    header = file.read(8, length)
    sealed = request.verify and header.startswith(_MARK)
    if sealed and header[: len(_OPENING) + _DIGITS] != _seal(memoryview(header)[len(_OPENING) + _DIGITS :]):
        raise ChecksumError(
            f"{file.name}: checksum mismatch in the header: the file was damaged after it was written. "
            "Get a fresh copy, or read it as it is with verify=False (--no-verify)."
        )
    metadata, entries = _parse(header, file.name)
    _check_tiling(entries, file, 8 + length)
    metadata.pop(_HEADER_KEY, None)
    listed = metadata.pop(_CHECKSUMS_KEY, "")
    digests = _parse_digests(listed, entries, file.name) if sealed else None
    tensors = dict(zip(entries, _tensors(entries, file, 8 + length, digests), strict=True))
    return Checkpoint(tensors, "safetensors", metadata)


def _parse(header: bytearray, where: str) -> tuple[dict[str, str], dict[str, _Entry]]:
    check_limit(header.count(b'"data_offsets"'), MAX_TENSORS, "tensors", where)
    name = "the header"
    try:
        fields = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        name = _METADATA
        metadata = msgspec.json.decode(fields.pop(_METADATA, b"null"), type=dict[str, str] | None)
        decode, entries = msgspec.json.Decoder(_Entry).decode, {}
        for name, raw in fields.items():
            entries[name] = decode(raw)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FormatError(f"{where} is damaged: in its safetensors header, {name!r} is malformed: {error}.") from error
    return metadata or {}, entries


def _check_tiling(entries: dict[str, _Entry], file: File, start: int) -> None:
    """The tensors must cover the data exactly: a hole or an overlap means that one of them is not where it says."""
    end = 0
    for begin, stop in sorted(entry.data_offsets for entry in entries.values()):
        if begin != end:
            name = next(name for name, entry in entries.items() if entry.data_offsets == (begin, stop))
            raise FormatError(f"{file.name} is damaged: tensor {name!r} starts at byte {begin:,}, not at {end:,}.")
        end = stop
    file.require(start, end, "its header says that it")
    if start + end < file.size:
        raise FormatError(f"{file.name} is damaged: {file.size - start - end:,} bytes follow its last tensor.")


def _parse_digests(listed: str, entries: dict[str, _Entry], where: str) -> Sequence[int]:
    if not listed.startswith(_SCHEME):
        raise FormatError(f"{where} has checksums from a newer weightport. Upgrade to read it.")
    count = sum(chunk_count(entry.data_offsets[1] - entry.data_offsets[0]) for entry in entries.values())
    try:
        return struct.unpack(f">{count}Q", bytes.fromhex(listed.removeprefix(_SCHEME)))
    except (ValueError, struct.error) as error:
        raise FormatError(f"{where} is damaged: its checksums do not fit its tensors.") from error


def _tensors(entries: dict[str, _Entry], file: File, start: int, digests: Sequence[int] | None) -> Iterator[Tensor]:
    used = 0
    checksum = None
    for name, entry in entries.items():
        type, shape, (begin, end) = _TYPES.get(entry.dtype), entry.shape, entry.data_offsets
        size = end - begin
        if type is None:
            raise FormatError(f"{file.name}: tensor {name!r} has the unknown dtype {entry.dtype!r}.")
        if prod(shape) * type.itemsize != size * type.block:
            check_size(shape, type, size, file.name, name)
        if not size:
            check_shape(shape, file.name, name)
        if digests is not None:
            checksum = ChunkChecksum(
                file, start + begin, size, name, digests[used : (used := used + chunk_count(size))]
            )
        if type.kind == "packed":
            yield Packed(Stored(file, start + begin, (size,), DTYPES["uint8"], None, checksum), shape, type)
        else:
            yield Stored(file, start + begin, shape, type, None, checksum)


def layout(checkpoint: Checkpoint) -> Layout:
    names, tensors = list(checkpoint), list(checkpoint.values())
    sizes = [tensor.nbytes for tensor in tensors]
    # Widest first, which aligns every tensor to its item size without the padding that the format forbids.
    order = sorted(range(len(names)), key=lambda index: -tensors[index].raw.type.itemsize)
    begins = dict(zip(order, accumulate((sizes[index] for index in order), initial=0), strict=False))
    if _METADATA in checkpoint:
        raise FormatError(f"safetensors reserves the name {_METADATA!r}. Rename that tensor.")
    entries = {
        name: _Entry(
            _CODES.get(tensor.type.name) or _refuse(name, tensor), tensor.shape, (begins[i], begins[i] + sizes[i])
        )
        for i, (name, tensor) in enumerate(zip(names, tensors, strict=True))
    }
    metadata = with_skeleton(checkpoint)
    if "format" not in metadata:
        # Hugging Face's loaders want `format` wherever there is metadata, but ours must not pass for evidence.
        metadata["format"] = "mlx" if metadata.setdefault(CONVENTION_KEY, "unknown") == "mlx" else "pt"
    for key in (_HEADER_KEY, _CHECKSUMS_KEY):
        metadata.pop(key, None)
    before = f'","{_CHECKSUMS_KEY}":"{_SCHEME}'.encode()
    after = b'",' + msgspec.json.encode(metadata)[1:] + (b"," if entries else b"") + msgspec.json.encode(entries)[1:]
    count = sum(map(chunk_count, sizes))
    length = len(_OPENING) + _DIGITS + len(before) + count * _DIGITS + len(after)
    padding = b" " * (-(8 + length) % _ALIGNMENT)
    length += len(padding)
    if length > MAX_HEADER_BYTES:
        raise FormatError(f"A safetensors header holds {MAX_HEADER_BYTES:,} bytes, not {length:,}. Write more shards.")

    def frame(digests: Sequence[Sequence[int]]) -> list[tuple[int, bytes]]:
        in_header_order = (found for _, found in sorted(zip(order, digests, strict=True)))
        rest = (
            before + struct.pack(f">{count}Q", *chain.from_iterable(in_header_order)).hex().encode() + after + padding
        )
        return [(0, length.to_bytes(8, "little") + _seal(memoryview(rest)) + rest)]

    offsets = [8 + length + begins[index] for index in order]
    return Layout(8 + length + sum(sizes), [tensors[index] for index in order], offsets, frame, xxh3)


def _seal(rest: memoryview) -> bytes:
    """The start of a header whose other bytes are `rest`."""
    return _OPENING + b"%016x" % xxh3(rest)


def _refuse(name: str, tensor: Tensor) -> str:
    raise cannot_hold("safetensors", name, tensor)
