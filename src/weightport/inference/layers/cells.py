"""Finds LSTM and GRU cells. Each is one layer, because frameworks cut, order and add up its gates in many ways."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

from weightport.frameworks.conventions import CONVENTIONS
from weightport.frameworks.conventions.forms import Form, Leaf
from weightport.inference.layers import naming
from weightport.inference.layers.layer import GATES, Cell, Layer, Part, group

_FORMS = [form for convention in CONVENTIONS.values() for form in convention.forms if form.kind in GATES]
# torch keeps all the layers and directions of a network in one module.
_NUMBERED = re.compile(r"(?P<name>.*?)(?P<suffix>_l[0-9]+(_reverse)?)?", re.DOTALL)


def layers_of(ours: Sequence[Part], theirs: Sequence[Part]) -> tuple[list[Layer], list[Layer]]:
    """Group the parts of both sides. A cell stays together only if the other side has one of its kind and sizes."""
    builtin = [list(_builtin(parts)) for parts in (ours, theirs)]
    found = [
        [*own, *_handwritten(_without(parts, own), _signatures(others) - _signatures(own))]
        for parts, own, others in zip((ours, theirs), builtin, reversed(builtin), strict=True)
    ]
    # One matrix for both input and state looks like any linear layer, so the other side must bear it out.
    certain = _signatures(layer for side in found for layer in side if sum(map(_is_matrix, layer.parts.values())) > 1)
    shared = _signatures(found[0]) & _signatures(found[1]) & certain
    cells = [[layer for layer in side if _signatures([layer]) <= shared] for side in found]
    return group(_without(ours, cells[0]), cells[0]), group(_without(theirs, cells[1]), cells[1])


def _signatures(layers: Iterable[Layer]) -> set[tuple[str, int, int]]:
    return {layer.cell.signature for layer in layers if layer.cell}


def _without(parts: Sequence[Part], cells: Iterable[Layer]) -> list[Part]:
    taken = {part for layer in cells for part in layer.parts.values()}
    return [part for part in parts if part not in taken]


def _is_matrix(part: Part) -> bool:
    return len(part.shape) == 2


def _builtin(parts: Sequence[Part]) -> Iterator[Layer]:
    """The cells whose tensors have the names that some framework gives them."""
    names = {leaf.name for form in _FORMS for leaf in form.leaves}
    owners: dict[str, dict[str, Part]] = {}
    for part in parts:
        match = _NUMBERED.fullmatch(part.address)
        assert match is not None
        segments = re.split(r"[./]", match["name"])
        for length in (1, 2):
            if (leaf := ".".join(segments[-length:])) in names:
                path = [*segments[:-length], (match["suffix"] or "").removeprefix("_")]
                owners.setdefault(".".join(filter(None, path)), {})[leaf] = part
    for owner, stored in owners.items():
        readings = (_in_form(owner, stored, form) for form in _FORMS if not stored.keys() <= {"kernel", "bias", "b"})
        if fitting := list(filter(None, readings)):
            yield max(fitting, key=lambda layer: len(layer.parts))


def _in_form(name: str, stored: Mapping[str, Part], form: Form) -> Layer | None:
    leaves = [(leaf, stored[leaf.name]) for leaf in form.leaves if leaf.name in stored]
    held = {terms[0] for leaf, _ in leaves for terms in leaf.parts}
    return _cell(name, form.kind, leaves) if held >= form.matrices else None


def _cell(name: str, kind: str, leaves: Sequence[tuple[Leaf, Part]], *, is_handwritten: bool = False) -> Layer | None:
    """A layer of these tensors if their shapes agree. The first holds a matrix for the input."""
    leaf, part = leaves[0]
    if not _is_matrix(part):
        return None
    writes, reads = part.shape if leaf.axes == "oi" else part.shape[::-1]
    hidden = writes * len(_sides(leaf)) // len(leaf.parts)
    inputs = reads - hidden * ("h" in _sides(leaf))
    keys = ["weight", *(f"leaf {place}" for place in range(1, len(leaves)))]
    cell = Cell(kind, inputs, hidden, {key: leaf for key, (leaf, _) in zip(keys, leaves, strict=True)}, is_handwritten)
    if min(inputs, hidden) < 1 or not all(_fits(cell, leaf, part) for leaf, part in leaves):
        return None
    return Layer(name, {key: part for key, (_, part) in zip(keys, leaves, strict=True)}, is_loose=True, cell=cell)


def _sides(leaf: Leaf) -> set[str]:
    """What a matrix multiplies: x, the input, or h, the state."""
    return {terms[0].partition(".")[0] for terms in leaf.parts}


def _fits(cell: Cell, leaf: Leaf, part: Part) -> bool:
    if not leaf.is_matrix:
        return prod(part.shape) == cell.hidden * len(leaf.parts)
    reads = sum(cell.inputs if side == "x" else cell.hidden for side in _sides(leaf))
    writes = cell.hidden * len(leaf.parts) // len(_sides(leaf))
    return part.shape == ((writes, reads) if leaf.axes == "oi" else (reads, writes))


def _handwritten(parts: Sequence[Part], signatures: Iterable[tuple[str, int, int]]) -> Iterator[Layer]:
    """The modules whose tensors, or whose children's, have the shapes of such a cell. The gates' order is a guess."""
    for kind, inputs, hidden in sorted(signatures):
        width = len(GATES[kind]) * hidden
        shapes = [{(width, reads), (reads, width)} for reads in (inputs, hidden, inputs + hidden)]
        related = {(width,), (hidden,)}.union(*shapes)
        for levels in (1, 2):
            owners: dict[str, list[Part]] = {}
            for part in (part for part in parts if part.shape in related and part.is_float):
                parent = naming.parent_of(part.address)
                owners.setdefault(parent if levels == 1 else naming.parent_of(parent), []).append(part)
            found = (_by_shapes(name, members, kind, hidden) for name, members in owners.items())
            cells = [layer for layer in found if layer and _signatures([layer]) == {(kind, inputs, hidden)}]
            parts = _without(parts, cells)
            yield from cells


def _by_shapes(name: str, members: Sequence[Part], kind: str, hidden: int) -> Layer | None:
    gates = GATES[kind]
    width = len(gates) * hidden
    matrices = sorted(filter(_is_matrix, members), key=lambda part: hidden in part.shape)
    owners = [naming.split_role(matrix.address)[0] for matrix in matrices]
    biases = [part for part in members if part.shape == (width,)]
    biases.sort(key=lambda bias: naming.split_role(bias.address)[0] in owners[1:])
    if len(matrices) not in (1, 2) or len(biases) > 2:
        return None

    def leaf(template: str, axes: str = "") -> Leaf:
        return Leaf("", " ".join(template.replace("*", gate) for gate in gates), axes)

    axes = "oi" if matrices[-1].shape[0] == width else "io"
    leaves = [leaf("x.*", axes), leaf("h.*", axes)] if len(matrices) == 2 else [leaf("x.* h.*", axes)]
    leaves += [leaf("bx.*+bh.*")] if len(biases) == 1 else [leaf("bx.*"), leaf("bh.*")][: len(biases)]
    narrow = [part for part in members if part.shape == (hidden,)]
    if kind == "gru" and len(biases) == len(narrow) == 1:
        # The state's bias for the new gate is multiplied by the reset gate, so it cannot join the sum.
        leaves[-1:] = [replace(leaves[-1], roles=leaves[-1].roles.removesuffix("+bh.n")), Leaf("", "bh.n")]
        biases += narrow
    return _cell(name, kind, list(zip(leaves, [*matrices, *biases], strict=True)), is_handwritten=True)
