"""npz: a zip file of npy records. Text becomes extras. Objects are pickles, which may hold more arrays."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from weightport.core.errors import FormatError
from weightport.engine.layout import Layout
from weightport.formats.common import cannot_hold
from weightport.formats.npy.records import MAGIC, TextBudget, encode_header, read_header
from weightport.formats.pickles.plain import read_pickle
from weightport.formats.request import Request
from weightport.formats.zip.archive import Archive
from weightport.formats.zip.directory import Member, read_directory
from weightport.formats.zip.metadata import read_metadata
from weightport.formats.zip.writing import NewMember, zip_layout
from weightport.storage.files import File, MemoryFile
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.extras import Extras, Opaque
from weightport.tensors.skeleton import with_skeleton
from weightport.tensors.tensor import Tensor

_SUFFIX = ".npy"
_TEXTS_KEY = "weightport.npz_texts"  # In the metadata: the extras that were members, and go back to being so.
_FINDER_LITTER = re.compile(r"__MACOSX/(.*/)?\._")


def sniff(head: bytes, file: File) -> bool:
    names = read_directory(file).members
    return not names or any(name.endswith(_SUFFIX) for name in names)


def read(file: File, request: Request) -> Checkpoint:
    archive, budget = Archive(file, request.verify), TextBudget(file.name)
    tensors: dict[str, Any] = {}
    others: dict[str, Any] = {}
    for member in archive.members.values():
        name = member.name.removesuffix(_SUFFIX)
        if _FINDER_LITTER.match(name) or member.name.endswith("/"):
            continue
        is_record = name != member.name or archive.peek(member, len(MAGIC)) == MAGIC
        value = _read_record(archive, member, name, budget) if is_record else Opaque("file")
        for key, leaf in _leaves(name, value):
            if key in tensors or key in others:
                raise FormatError(f"{file.name} has two members for the name {key!r}. Remove one.")
            (tensors if isinstance(leaf, Tensor) else others)[key] = leaf
    texts = [name for name, value in others.items() if name + _SUFFIX in archive.members and type(value) is str]
    metadata = read_metadata(archive, {_TEXTS_KEY: json.dumps(texts)} if texts else {})
    return Checkpoint(tensors, "npz", metadata, Extras(others), origin=file.name)


def _leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    if type(value) is not Checkpoint:
        return [(name, value)]
    return [(f"{name}.{key}" if key else name, leaf) for key, leaf in (*value.items(), *value.extras.items())]


def _read_record(archive: Archive, member: Member, name: str, budget: TextBudget) -> Any:
    where = archive.file.name
    header, description = read_header(partial(archive.peek, member), where, name)
    if description.is_pickled:
        # It is read whole. Weights hardly compress, so what inflates beyond that counts as text.
        budget.spend_bytes(max(0, member.size - 4 * member.stored_size))
        return read_pickle(MemoryFile(archive.read(member)[len(header) :], where)) or Opaque("numpy.ndarray")
    if description.type is None and not description.is_text:
        return Opaque("numpy.ndarray")
    if len(header) + description.nbytes != member.size:
        raise FormatError(
            f"{where} is damaged: {name!r} has the shape {list(description.shape)}, which takes "
            f"{description.nbytes:,} bytes, but has {member.size - len(header):,}. Get a fresh copy."
        )
    if description.type is None:
        budget.spend(description)
        return description.text(archive.read(member)[len(header) :], where, name)
    if not description.nbytes:
        archive.read(member)  # No later read would check the header's CRC.
    file, start = archive.locate(member)
    return description.tensor(file, start + len(header), archive.checksum(member, name, header))


def layout(checkpoint: Checkpoint) -> Layout:
    members = []
    for name, tensor in checkpoint.items():
        if tensor.type.kind == "packed":
            raise cannot_hold("npz", name, tensor)
        members.append(NewMember(name + _SUFFIX, encode_header(tensor.shape, tensor.type.name), tensor))
    return zip_layout([*members, *_text_members(checkpoint)], with_skeleton(checkpoint))


def _text_members(checkpoint: Checkpoint) -> Iterator[NewMember]:
    """Strings that an npz file once had as members, for the loaders that expect it. MLX refuses a file with any."""
    if checkpoint.metadata.get(CONVENTION_KEY) == "mlx":
        return
    listed = checkpoint.metadata.get(_TEXTS_KEY, "")
    for name, value in checkpoint.extras.items():
        if json.dumps(name) in listed and type(value) is str:
            np.save(record := io.BytesIO(), value)
            yield NewMember(name + _SUFFIX, record.getvalue())
