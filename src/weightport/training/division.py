"""Dividing a state among the processes that hold it, so that each part is written once."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import msgspec
import numpy as np

from weightport.core import trees
from weightport.core.dtypes import DTYPES
from weightport.core.errors import FormatError
from weightport.core.names import listing
from weightport.frameworks.shards import Sharded
from weightport.sources.pieces import PIECES_KEY, piece_name
from weightport.storage.checksums import xxh3
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.kernels import as_bytes
from weightport.tensors.regions import Shape
from weightport.tensors.skeleton import decode, encode, with_skeleton
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.training.capture import Captured, is_partial

_SAMPLE = 4096  # Elements by which replicas on a device are compared.


class _Held(msgspec.Struct, array_like=True):
    """What one process has of a tensor."""

    shape: Shape
    type: str
    fingerprint: int
    pieces: dict[str, int]
    """The size of each in elements, by its name in a file."""


class Offer(msgspec.Struct):
    """What one process has of the state."""

    step: int
    tree: str
    tensors: dict[str, _Held]
    kinds: dict[str, str]


def pieces_of(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """What this process could write of a tensor, by the names that it would have in a file."""
    if isinstance(tensor, Sharded) and is_partial(tensor):
        return {piece_name(name, shard.region): shard.tensor for shard in tensor.shards if shard.tensor.size}
    return {name: tensor}


def offer(step: int, captured: Captured) -> Offer:
    tensors = {
        name: _Held(
            tensor.shape,
            tensor.type.name,
            0 if name in captured.buffers else _fingerprint(tensor),
            {piece: part.size for piece, part in pieces_of(name, tensor).items()},
        )
        for name, tensor in captured.checkpoint.items()
    }
    return Offer(step, json.dumps(encode(captured.checkpoint.tree(lazy=True))), tensors, captured.kinds)


def _fingerprint(tensor: Tensor) -> int:
    if not tensor.size or is_partial(tensor):
        return 0
    values = tensor.array if isinstance(tensor, InMemory) else tensor.reshape(-1)[:_SAMPLE].numpy()
    return xxh3(as_bytes(np.ascontiguousarray(values).reshape(-1).view(np.uint8)))


@dataclass(frozen=True)
class Division:
    shares: list[list[str]]
    """The pieces that each process writes."""
    metadata: dict[str, str]
    """For the first file: the whole tree, and the shapes of the tensors that are in pieces."""
    local: list[str]


def divide(offers: Sequence[Offer]) -> Division:
    if len(steps := {each.step for each in offers}) > 1:
        raise FormatError(f"The processes are saving different steps: {sorted(steps)}. All must save the same one.")
    tensors = _agreed([each.tensors for each in offers], lambda held: (held.shape, held.type, held.fingerprint))
    leaves, local = _merged_leaves(offers)
    extras, paths = Extras.gather(leaves, tensors)
    outline = {name: Tensor(held.shape, DTYPES[held.type]) for name, held in tensors.items()}
    metadata = with_skeleton(Checkpoint(outline, extras=extras, paths=paths))
    in_pieces = {name: held.shape for name, held in tensors.items() if name not in held.pieces}
    return Division(_shares(offers), metadata | {PIECES_KEY: json.dumps(in_pieces)}, local)


def _merged_leaves(offers: Sequence[Offer]) -> tuple[dict[str, tuple[trees.TreePath, Any]], list[str]]:
    """The leaves of all the processes' trees, and the names of those that only some have."""
    flat = [trees.flatten(decode(json.loads(tree))) for tree in dict.fromkeys(each.tree for each in offers)]
    leaves = _agreed(flat, lambda leaf: leaf[1] if isinstance(leaf[1], set) else repr(leaf[1]))
    if len(flat) > 1:
        inner = {path[:depth] for path, _ in leaves.values() for depth in range(len(path))}
        _refuse_differences([name for name, (path, _) in leaves.items() if path in inner])
    return leaves, [name for name in leaves if not all(name in each for each in flat)]


def _agreed(mappings: Sequence[Mapping[str, Any]], identity: Callable[[Any], object]) -> dict[str, Any]:
    """The union of mappings, which must agree wherever they share a name."""
    union: dict[str, Any] = {}
    differing = {
        name
        for mapping in mappings
        for name, value in mapping.items()
        if identity(union.setdefault(name, value)) != identity(value)
    }
    _refuse_differences(sorted(differing))
    return union


def _refuse_differences(names: Sequence[str]) -> None:
    if names:
        raise FormatError(
            f"These are not sharded, yet differ between processes, so all but one would be lost:\n{listing(names)}\n"
            'Give each process\'s own value a key of its own, as in {"rng": {rank: generator}}.'
        )


def _shares(offers: Sequence[Offer]) -> list[list[str]]:
    """Give each piece to one of its holders: those with no choice first, then the largest, to the least loaded."""
    holders: dict[str, list[int]] = {}
    sizes: dict[str, int] = {}
    covered: Counter[str] = Counter()
    for index, each in enumerate(offers):
        for name, held in each.tensors.items():
            for piece, size in held.pieces.items():
                covered[name] += size * (piece not in holders)
                holders.setdefault(piece, []).append(index)
                sizes[piece] = size * DTYPES[held.type].itemsize
    shapes = {name: held.shape for each in offers for name, held in each.tensors.items()}
    if odd := [name for name, shape in shapes.items() if covered[name] != prod(shape)]:
        raise FormatError(f"The processes' shards do not make up these tensors. Shard them alike:\n{listing(odd)}")
    loads, writers = [0] * len(offers), {}
    for piece in sorted(holders, key=lambda piece: (len(holders[piece]) > 1, -sizes[piece])):
        writers[piece] = min(holders[piece], key=loads.__getitem__)
        loads[writers[piece]] += sizes[piece]
    shares: list[list[str]] = [[] for _ in offers]
    for piece in holders:
        shares[writers[piece]].append(piece)
    return shares
