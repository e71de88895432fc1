"""What `torch.export.save` writes (`.pt2`): a zip file of programs, each with its state dict."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from weightport.core.dtypes import DTYPES
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_TENSORS, check_limit
from weightport.formats.pytorch import SAVED_BY_TORCH
from weightport.formats.pytorch import zip as torch_zip
from weightport.formats.pytorch.storages import Storage, strided_tensor, unsupported
from weightport.formats.request import Request
from weightport.formats.zip.archive import Archive
from weightport.formats.zip.directory import Member, read_directory
from weightport.storage.files import File, Window
from weightport.tensors.checkpoint import Checkpoint

# A program's weights are listed in JSON or, in older archives, are one file from `torch.save`.
_STATE_DICT = re.compile(
    r"[^/]*/data/weights/(?P<program>[^/]+?)(?:_weights_config\.json|\.pt)|serialized_state_dict\.(?:pt|json)"
)
_OLDER_TYPES = "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool bfloat16"
_NEWER_TYPES = "uint16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu uint32 uint64"
_TYPE_NAMES = dict(enumerate(_OLDER_TYPES.split(), 1)) | dict(enumerate(_NEWER_TYPES.split(), 28))


class _Integer(msgspec.Struct):
    as_int: int


class _Geometry(msgspec.Struct):
    dtype: int
    sizes: list[_Integer]
    strides: list[_Integer]
    storage_offset: _Integer


class _Weight(msgspec.Struct):
    path_name: str
    use_pickle: bool
    tensor_meta: _Geometry


class _Listing(msgspec.Struct):
    config: dict[str, _Weight]


def sniff(head: bytes, file: File) -> bool:
    return any(map(_STATE_DICT.fullmatch, read_directory(file).members))


def read(file: File, request: Request) -> Checkpoint:
    archive = Archive(file, request.verify)
    programs = {
        match["program"]: _state_dict(archive, member, request)
        for name, member in archive.members.items()
        if (match := _STATE_DICT.fullmatch(name))
    }
    tree = programs if len(programs) > 1 else programs.popitem()[1]
    return Checkpoint.from_tree(tree, file.name, format="torch-export", metadata=dict(SAVED_BY_TORCH))


def _state_dict(archive: Archive, member: Member, request: Request) -> Any:
    if not member.name.endswith("_weights_config.json"):
        return _torch_saved(archive, member, request)
    data, where = archive.read(member), archive.file.name
    check_limit(data.count(b'"path_name"'), MAX_TENSORS, "tensors", where)
    try:
        weights = msgspec.json.decode(data, type=_Listing).config
        return _weights(archive, member.name.rpartition("/")[0], weights, request)
    except FormatError:
        raise
    except (msgspec.DecodeError, TypeError, ValueError, RecursionError) as error:
        raise FormatError(f"{where} is damaged: its list of weights is malformed: {error}.") from error


def _weights(archive: Archive, folder: str, weights: Mapping[str, _Weight], request: Request) -> dict[str, Any]:
    values, storages = {}, dict[str, Storage]()
    for name, weight in weights.items():
        member, geometry = archive.member(f"{folder}/{weight.path_name}"), weight.tensor_meta
        if weight.use_pickle:  # A tensor subclass.
            values[name] = _torch_saved(archive, member, request)
            continue
        type_name = _TYPE_NAMES.get(geometry.dtype, f"of the unknown type {geometry.dtype}")
        if type_name not in DTYPES:
            raise unsupported(archive.file.name, f"tensor {name!r}", type_name)
        if member.name not in storages:
            storages[member.name] = Storage(*archive.locate(member), member.size, archive.checksum(member, name))
        shape, strides = (tuple(size.as_int for size in sizes) for sizes in (geometry.sizes, geometry.strides))
        offset = geometry.storage_offset.as_int
        values[name] = strided_tensor(storages[member.name], name, offset, shape, strides, DTYPES[type_name])
    return values


def _torch_saved(archive: Archive, member: Member, request: Request) -> Any:
    inner = Window(*archive.locate(member), member.size, f"{archive.file.name} ({member.name})")
    return torch_zip.read(inner, request).tree(lazy=True)
