"""`.keras`: a zip file of the model's config and its weights in HDF5."""

from weightport.formats.hdf5.contents import Contents
from weightport.formats.hdf5.files import keras_checkpoint
from weightport.formats.request import Request
from weightport.formats.zip.archive import Archive
from weightport.formats.zip.directory import read_directory
from weightport.storage.checksums import Crc32Checksum
from weightport.storage.files import File, Window
from weightport.tensors.checkpoint import Checkpoint

_WEIGHTS = "model.weights.h5"
_DESCRIPTIONS = {"config.json": "model_config", "metadata.json": "keras_metadata"}


def sniff(head: bytes, file: File) -> bool:
    return _WEIGHTS in read_directory(file).members


def read(file: File, request: Request) -> Checkpoint:
    archive = Archive(file, request.verify)
    member = archive.member(_WEIGHTS)
    weights = Window(*archive.locate(member), member.size, f"{file.name} ({_WEIGHTS})")
    checksum = Crc32Checksum(weights, 0, member.size, _WEIGHTS, member.crc) if archive.verify else None
    metadata = {
        key: archive.read(archive.members[name]).decode(errors="backslashreplace")
        for name, key in _DESCRIPTIONS.items()
        if name in archive.members
    }
    return keras_checkpoint([Contents(weights, checksum)], file.name, metadata)
