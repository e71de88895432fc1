"""Finding what a file is from its content, and saying what it is instead when it is no checkpoint."""

import json
import re
from dataclasses import replace

from weightport import formats
from weightport.core.errors import FormatError
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.tensors.checkpoint import Checkpoint

_HEAD_BYTES = 4096

_NOT_CHECKPOINTS = {
    rb"\Z": "is empty. Download or save it again.",
    rb"version https://git-lfs": "is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.",
    rb"\s*<(!doctype|html|head|body|\?xml|!--)": "is an HTML page or an XML message, not a checkpoint. A download "
    "probably saved an error or a login page: use the file's direct address.",
    rb"\0+\Z": "starts with nothing but zeros, as an unfinished download does. Download it again.",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|BZh|\xfd7zXZ|7z\xbc\xaf|(?s:.{257})ustar": "is a compressed file or an archive. "
    "Unpack it first.",
    rb"PK\x03\x04": "is a zip file, but holds no weights from torch, NumPy or Keras. Unpack it first.",
    rb"(?s:....)TFL3": "is a TensorFlow Lite model, which weightport does not read. Open the model it was made from.",
    rb"lmgg|fmgg|tjgg": "is in GGML, the format before GGUF. Convert it to GGUF with llama.cpp.",
    rb"(?s:.{1,8})\Z": "is truncated: it is too short to be a checkpoint. Download or copy it again.",
}
# Files that are no use alone, by name, and what to open instead.
_PARTS = {
    r".*\.data-\d{5}-of-\d{5}|.*\.meta": "the .index file beside it",
    r"saved_model\.pb|.*\.distcp|\.metadata|_METADATA|_CHECKPOINT_METADATA|manifest\.ocdbt": "its folder",
    r".*\.onnx[._]data": "the .onnx file beside it",
}


def read_file(request: Request) -> Checkpoint:
    """Open one file in whichever format it has."""
    location = request.location
    file = location.open()
    try:
        checkpoint = _read(file, request)
    except BaseException as error:
        file.close()
        whole = next((whole for part, whole in _PARTS.items() if re.fullmatch(part, location.name)), None)
        if whole and isinstance(error, FormatError):
            raise FormatError(f"{location} is only a part of a checkpoint. Open {whole}.") from error
        raise
    return replace(checkpoint, origin=str(location), folder=location.parent, closers=(*checkpoint.closers, file.close))


def _read(file: File, request: Request) -> Checkpoint:
    head = bytes(file.read(0, min(file.size, _HEAD_BYTES)))
    for reader in (formats.module(name) for name in formats.FILE_FORMATS if formats.starts_as(name, head)):
        if not hasattr(reader, "sniff") or reader.sniff(head, file):
            return reader.read(file, request)
    if head.decode(json.detect_encoding(head), "replace").lstrip().startswith("{"):
        from weightport.sources.shards import read_index

        return read_index(request)
    for pattern, what in _NOT_CHECKPOINTS.items():
        if re.match(pattern, head.removeprefix(b"\xef\xbb\xbf"), re.IGNORECASE):
            raise FormatError(f"{file.name} {what}")
    raise FormatError(
        f"{file.name} is in no checkpoint format that weightport reads, or is damaged: it starts {head[:16]!r}."
    )
