"""What `torch.save` wrote before version 1.6: five pickles in a row, then each storage after its length."""

import pickle

from weightport.core.errors import FormatError, WeightportError
from weightport.formats.pickles.graph import MALFORMED, Node, Pickled
from weightport.formats.pickles.machine import unpickle
from weightport.formats.pytorch import SAVED_BY_TORCH
from weightport.formats.pytorch.objects import TorchUnfolder
from weightport.formats.pytorch.storages import Storage, parse_reference
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import Checkpoint

_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_OPENINGS = tuple(pickle.dumps(_MAGIC_NUMBER, protocol) for protocol in range(6))
_VERSION = 1001
_LENGTH_BYTES = 8


def sniff(head: bytes, file: File) -> bool:
    return head.startswith(_OPENINGS) or _is_tar(head)


def _is_tar(head: bytes) -> bool:
    """The first member of torch's oldest form is `sys_info`, perhaps after a header of extended attributes."""
    return head[257:262] == b"ustar" and any(head.startswith(b"sys_info\0", at) for at in (0, 1024))


def read(file: File, request: Request) -> Checkpoint:
    if _is_tar(bytes(file.read(0, min(file.size, 2048)))):
        raise FormatError(
            f"{file.name} is in torch's tar format from before 2017, which weightport does not read. "
            "If you trust it, load it with torch.load(weights_only=False) and save it again."
        )
    content, storages = read_pickles(file)
    unfolder = TorchUnfolder(content, lambda key, _: storages[key])
    return unfolder.checkpoint(format="torch-legacy", metadata=dict(SAVED_BY_TORCH))


def read_pickles(file: File) -> tuple[Pickled, dict[str, Storage]]:
    """The saved object, and its storages by key."""
    version = unpickle(file, unpickle(file).end)
    machine = unpickle(file, version.end)  # Of no use: storages are little-endian on every one.
    content = unpickle(file, machine.end)
    keys = unpickle(file, content.end)
    if version.root != _VERSION:
        raise FormatError(f"{file.name} is damaged: it has an unknown version of torch's legacy format.")
    try:
        return content, _find_storages(file, keys.end, keys.root, content.persistent)
    except WeightportError:
        raise
    except MALFORMED as error:
        raise FormatError(f"{file.name} is damaged: its list of storages is malformed. Get a fresh copy.") from error


def _find_storages(file: File, end: int, keys: list[str], nodes: list[Node]) -> dict[str, Storage]:
    references = {reference.key: reference for reference in (parse_reference(node, file.name) for node in nodes)}
    if not all(type(key) is str for key in keys):
        raise TypeError("expected keys")
    storages, stream = {}, file.stream()
    for key in keys:
        reference, start = references[key], end + _LENGTH_BYTES
        storages[key] = Storage(file, start, reference.length * reference.type.itemsize)
        end = start + storages[key].size
    file.require(0, end, "its pickle says that it")
    for key, storage in storages.items():
        stream.seek(storage.start - _LENGTH_BYTES)
        if int.from_bytes(stream.read(_LENGTH_BYTES), "little") != references[key].length:
            raise ValueError("a storage has another length than its tensors expect")
    return storages
