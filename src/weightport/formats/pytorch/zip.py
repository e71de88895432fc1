"""What `torch.save` and `torch.jit.save` write: a zip file with a pickle, and a member for each storage."""

import re
from collections.abc import Iterator
from dataclasses import replace

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, check_limit
from weightport.engine.layout import Layout
from weightport.formats.pickles.machine import unpickle
from weightport.formats.pytorch import SAVED_BY_TORCH
from weightport.formats.pytorch.objects import Scripted, TorchUnfolder
from weightport.formats.pytorch.storages import Storage, refuse_quantized
from weightport.formats.request import Request
from weightport.formats.zip.archive import Archive
from weightport.formats.zip.directory import read_directory
from weightport.formats.zip.metadata import read_metadata
from weightport.storage.files import File, MemoryFile
from weightport.tensors.checkpoint import Checkpoint

_PICKLE = "data.pkl"
_CLASS = re.compile(
    r"^class (\w+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\]\n)?", re.MULTILINE
)


def sniff(head: bytes, file: File) -> bool:
    return any(map(_is_pickle, read_directory(file).members))


def _is_pickle(member_name: str) -> bool:
    return member_name.partition("/")[2] == _PICKLE


def read(file: File, request: Request) -> Checkpoint:
    archive = Archive(file, request.verify)
    pickle_name = next(filter(_is_pickle, archive.members), None)
    if pickle_name is None:
        raise FormatError(f"{file.name} is damaged: it has no {_PICKLE}. Get a fresh copy.")
    top = pickle_name.removesuffix(_PICKLE)
    is_script = f"{top}constants.pkl" in archive.members
    checkpoint = _read_pickle(archive, top, "data", dict(_script_classes(archive, top)) if is_script else {})
    if is_script and not checkpoint:  # Freezing turns a module's weights into constants of its code.
        checkpoint = _read_pickle(archive, top, "constants", {})
    return replace(checkpoint, metadata=read_metadata(archive, dict(SAVED_BY_TORCH)))


def _read_pickle(archive: Archive, top: str, stem: str, scripted: Scripted) -> Checkpoint:
    where, order = archive.file.name, archive.members.get(f"{top}byteorder")
    big_endian = order is not None and archive.read(order) == b"big"
    found: dict[str, Storage] = {}

    def storage(key: str, name: str) -> Storage:
        if key not in found:
            member = archive.member(f"{top}{stem}/{key}")
            found[key] = Storage(*archive.locate(member), member.size, archive.checksum(member, name), big_endian)
        return found[key]

    pickled = unpickle(MemoryFile(archive.read(archive.member(f"{top}{stem}.pkl")), where))
    checkpoint = TorchUnfolder(pickled, storage, scripted).checkpoint(format="torch-zip")
    refuse_quantized(pickled.persistent, where)
    return checkpoint


def _script_classes(archive: Archive, top: str) -> Iterator[tuple[str, set[str] | None]]:
    """Each module class with its parameters and buffers, which only TorchScript's source tells from other tensors."""
    start = f"{top}code/"
    sources = [member for name, member in archive.members.items() if name.startswith(start) and name.endswith(".py")]
    check_limit(sum(member.size for member in sources), MAX_HEADER_BYTES, "bytes of code", archive.file.name)
    for member in sources:
        module = member.name.removeprefix(start).removesuffix(".py").replace("/", ".")
        for match in _CLASS.finditer(archive.read(member).decode(errors="replace")):
            name, parameters, buffers = match.groups()
            yield f"{module}.{name}", None if buffers is None else set(f"{parameters}{buffers}".split('"')[1::2])


def layout(checkpoint: Checkpoint) -> Layout:
    from weightport.formats.pytorch.writing import torch_layout

    return torch_layout(checkpoint)
