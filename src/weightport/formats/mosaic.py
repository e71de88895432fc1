"""A tensor that was saved in pieces, as training on many devices leaves it."""

from collections.abc import Sequence

from weightport.core.errors import FormatError
from weightport.tensors.derived import concat
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor

Piece = tuple[Shape, Tensor]
"""The position of a piece's first element, and the piece."""


def mosaic(pieces: Sequence[Piece], shape: Shape, where: str, name: str) -> Tensor:
    """The tensor that `pieces` cover exactly: a gap is an error, never zeros."""
    try:
        if all(len(corner) == piece.ndim == len(shape) for corner, piece in pieces):
            corner, whole = _join([piece for piece in pieces if piece[1].size] or pieces[:1])
            if whole.shape == shape and not any(corner):
                return whole
    except (ValueError, IndexError, RecursionError):
        pass
    raise FormatError(f"{where}: the pieces of tensor {name!r} do not make up {list(shape)}. The save is incomplete.")


def _join(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    for axis in range(len(pieces[0][0])):
        if len(bands := _bands(pieces, axis)) > 1:
            corners, parts = zip(*map(_join, bands), strict=True)
            expected = list(corners[0])
            for corner, part in zip(corners, parts, strict=True):
                if list(corner) != expected:
                    raise ValueError("There is a gap between the pieces.")
                expected[axis] += part.shape[axis]
            return corners[0], concat(parts, axis)
    raise ValueError("The pieces overlap.")


def _bands(pieces: Sequence[Piece], axis: int) -> list[list[Piece]]:
    """The pieces, grouped between the cuts across `axis` that pass through none."""
    bands: list[list[Piece]] = []
    end = 0
    for corner, piece in sorted(pieces, key=lambda piece: piece[0][axis]):
        if not bands or corner[axis] >= end:
            bands.append([])
        bands[-1].append((corner, piece))
        end = max(end, corner[axis] + piece.shape[axis])
    return bands
