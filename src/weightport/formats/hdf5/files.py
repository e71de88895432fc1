"""A bare HDF5 file: Keras weights or a legacy Keras model, NetCDF-4, or anyone's own arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightport.core import trees
from weightport.core.errors import FormatError
from weightport.formats.hdf5.contents import Contents
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint

_KERAS_ATTRIBUTES = {"keras_version", "model_config", "layer_names", "layer_names0"}
_BARE_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_RENAMED_VARIABLE = "_nc4_non_coord_"  # Before a variable that has a dimension's name but is not its coordinate.
_NETCDF_MARKS = {"_NCProperties", "_nc3_strict", "_Netcdf4Dimid", "_Netcdf4Coordinates"}
_BOOKKEEPING = {*_NETCDF_MARKS, "CLASS", "NAME", "DIMENSION_LIST", "REFERENCE_LIST", "dtype"}


def read(file: File, request: Request) -> Checkpoint:
    contents = Contents(file)
    attributes = contents.attributes
    if any(map(_marks_netcdf, attributes.values())):
        contents.datasets = {
            path.replace(_RENAMED_VARIABLE, ""): dataset
            for path, dataset in contents.datasets.items()
            if not attributes.get(path, {}).get("NAME", "").startswith(_BARE_DIMENSION)
        }
        return _checkpoint([contents], "netcdf", file.name)
    has_variables = any(group.rpartition("/")[2] == "vars" for group in contents.groups)
    if has_variables or not _KERAS_ATTRIBUTES.isdisjoint(attributes.get("", {})):
        return keras_checkpoint([contents], file.name, {})
    return _checkpoint([contents], "hdf5", file.name)


def _marks_netcdf(attributes: Mapping[str, str]) -> bool:
    return not _NETCDF_MARKS.isdisjoint(attributes) or attributes.get("NAME", "").startswith(_BARE_DIMENSION)


def keras_checkpoint(parts: Sequence[Contents], where: str, metadata: Mapping[str, str]) -> Checkpoint:
    checkpoint = _checkpoint(parts, "keras", where)
    return replace(checkpoint, metadata={**checkpoint.metadata, **metadata, CONVENTION_KEY: "keras"})


def _checkpoint(parts: Sequence[Contents], format: str, where: str) -> Checkpoint:
    """The parts' datasets as one tree. An attribute becomes the metadata `object:attribute`."""
    leaves: dict[trees.TreePath, Any] = {}
    for part in parts:
        for path, dataset in part.datasets.items():
            if leaves.setdefault(tuple(path.split("/")), dataset) is not dataset:
                raise FormatError(f"{where}: two shards hold {path!r}. They are from different saves.")
    if any(path[:depth] in leaves for path in leaves for depth in range(1, len(path))):
        raise FormatError(f"{where} is damaged: one path is both a dataset and a group.")
    metadata = {
        f"{path.replace('/', '.')}:{key}" if path else key: text
        for part in parts
        for path, texts in part.attributes.items()
        for key, text in texts.items()
        if key not in _BOOKKEEPING
    }
    closers = [part.close for part in parts]
    tree = trees.unflatten(leaves.items())
    return Checkpoint.from_tree(tree, where, format=format, metadata=metadata, closers=closers)
