"""Keras weights in several HDF5 files, opened by their `.weights.json` index."""

from contextlib import ExitStack
from dataclasses import replace

import msgspec

from weightport.core.errors import FormatError
from weightport.formats.common import open_named
from weightport.formats.hdf5.contents import Contents
from weightport.formats.hdf5.files import keras_checkpoint
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import Checkpoint


class _Index(msgspec.Struct):
    weight_map: dict[str, list[str] | str]
    """The files that hold each group's variables."""


def read(file: File, request: Request) -> Checkpoint:
    try:
        index = msgspec.convert(request.location.read_json(), _Index)
    except msgspec.ValidationError as error:
        raise FormatError(f"{file.name} is damaged: it is no index of Keras shards: {error}.") from error
    homes = {group: [names] if isinstance(names, str) else names for group, names in index.weight_map.items()}
    with ExitStack() as opened:
        parts = {}
        for name in dict.fromkeys(name for names in homes.values() for name in names):
            parts[name] = Contents(open_named(request.location.parent, file.name, opened, name))
            opened.callback(parts[name].close)
        groups = {group for part in parts.values() for group in part.groups}
        if absent := [group for group in homes if group.strip("/") not in groups]:
            raise FormatError(f"The shards of {file.name} lack {absent[0]!r}. They are from different saves.")
        checkpoint = keras_checkpoint(list(parts.values()), file.name, {})
        return replace(checkpoint, closers=(opened.pop_all().close,))
