"""Tensors that several processes stored in pieces, each in its own file. See docs/training.md."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

import msgspec

from weightport.core.errors import FormatError
from weightport.formats.mosaic import Piece, mosaic
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.regions import Region, Shape
from weightport.tensors.tensor import Tensor

STEP_KEY = "weightport.step"
"""In the metadata of a trainer's files: the step that they belong to."""
PIECES_KEY = "weightport.pieces"
"""In the metadata: the whole shape of each tensor that is stored in pieces, as JSON."""

_PIECE = re.compile(r"(.*)\[(\d{1,18}:\d{1,18}(?:,\d{1,18}:\d{1,18})*)\]", re.DOTALL)


def piece_name(name: str, region: Region) -> str:
    return f"{name}[{','.join(f'{indices.start}:{indices.stop}' for indices in region)}]"


def join_pieces(checkpoint: Checkpoint, files: Iterable[Checkpoint]) -> Checkpoint:
    """The checkpoint that was merged from `files`, with each tensor that is in pieces made whole."""
    if len({file.metadata.get(STEP_KEY) for file in files}) > 1:
        raise FormatError(f"{checkpoint.origin} is damaged: its files are from different steps.")
    metadata = dict(checkpoint.metadata)
    if (listed := metadata.pop(PIECES_KEY, None)) is None:
        return checkpoint
    return replace(checkpoint, tensors=_joined(checkpoint, listed, checkpoint.origin), metadata=metadata)


def _joined(tensors: Mapping[str, Tensor], listed: str, where: str) -> dict[str, Tensor]:
    try:
        shapes = msgspec.json.decode(listed, type=dict[str, Shape])
    except msgspec.DecodeError as error:
        raise FormatError(f"{where} is damaged: its {PIECES_KEY} metadata is malformed: {error}.") from error
    joined: dict[str, Tensor] = {}
    pieces: dict[str, list[Piece]] = {name: [] for name in shapes}
    for name, tensor in tensors.items():
        if (match := _PIECE.fullmatch(name)) and match[1] in shapes:
            corner = tuple(int(bounds.partition(":")[0]) for bounds in match[2].split(","))
            pieces[match[1]].append((corner, tensor))
        else:
            joined[name] = tensor
    return joined | {name: mosaic(pieces[name], shape, where, name) for name, shape in shapes.items()}
