"""The ops that take the gates of a recurrent cell from one way of storing them to another."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

from weightport.frameworks.conventions.special import LoweredForgetBias
from weightport.inference.layers.layer import GATES, Layer, Part
from weightport.inference.matches.links import Link, Op, for_each, only, reshaped, zeros

_OTHER_SIDE = str.maketrans("xh", "hx")


@dataclass(frozen=True)
class _Stored:
    """One tensor of a cell."""

    part: Part
    pieces: Sequence[Sequence[str]]
    """The roles, as in the table of conventions, of which each piece is the sum."""
    axis: int | None
    """Of a matrix, the one for outputs."""
    forget_bias: int
    """What the cell adds to it as it runs."""

    @property
    def gates(self) -> list[str]:
        return list(dict.fromkeys(roles[0][-1] for roles in self.pieces))

    @property
    def sides(self) -> str:
        """What a matrix multiplies, in order: x, the input, and h, the state. Biases have "b"."""
        return "".join(dict.fromkeys(roles[0][0] for roles in self.pieces))


def cell_links(source: Layer, target: Layer, order: Sequence[int], *, swapped: bool) -> Iterator[Link]:
    """One side may have its gates in another `order` than assumed, and its input and state `swapped`."""
    assert source.cell is not None
    held, wanted = _tensors(source), _tensors(target)
    varied = held if source.cell.is_handwritten else wanted
    gates = [GATES[source.cell.kind][place] for place in order]
    varied[:] = [_varied(stored, gates, swapped=swapped) for stored in varied]

    groups: dict[str, list[_Stored]] = {}
    for stored in wanted:
        twins = [other for other in held if (other.pieces, other.forget_bias) == (stored.pieces, stored.forget_bias)]
        if twins:
            ops: list[Op] = ["transpose"] if twins[0].axis != stored.axis else reshaped(twins[0].part, stored.part)
            yield Link((twins[0].part,), (stored.part,), ops)
        elif stored.sides == "b" and not any(_supplies(other, [stored]) for other in held):
            yield Link((), (stored.part,), zeros(stored.part.shape))
        else:
            groups.setdefault(stored.sides, []).append(stored)
    for sides, targets in groups.items():
        sources = [stored for stored in held if _supplies(stored, targets)]
        if sides == "b":
            yield _bias_link(sources, targets, source.cell.hidden)
        else:
            yield _matrix_link(sources, targets, {"x": source.cell.inputs, "h": source.cell.hidden})


def _tensors(layer: Layer) -> list[_Stored]:
    assert layer.cell is not None
    return [
        _Stored(
            layer.parts[key],
            leaf.parts,
            leaf.axes.index("o") if leaf.is_matrix else None,
            int(isinstance(leaf, LoweredForgetBias)),
        )
        for key, leaf in layer.cell.leaves.items()
    ]


def _varied(stored: _Stored, gates: Sequence[str], *, swapped: bool) -> _Stored:
    pieces = stored.pieces
    if gates:
        pieces = sorted(pieces, key=lambda roles: (roles[0].startswith("bh"), gates.index(roles[0][-1])))
    if swapped and len(pieces) > 1 and all(len(roles) == 1 for roles in pieces):
        pieces = [[role.translate(_OTHER_SIDE)] for (role,) in pieces]
    return replace(stored, pieces=pieces)


def _supplies(source: _Stored, targets: Sequence[_Stored]) -> bool:
    wanted = {role for target in targets for roles in target.pieces for role in roles}
    return any(roles[0] in wanted for roles in source.pieces)


def _matrix_link(sources: list[_Stored], targets: list[_Stored], widths: Mapping[str, int]) -> Link:
    """The sources become one matrix, which is then reordered or dealt out."""
    first, sides, axis = sources[0], targets[0].sides, sources[0].axis or 0
    wanted = [gate for target in targets for gate in target.gates]
    held = first.gates if len(first.gates) > 1 else wanted
    sources.sort(key=lambda source: (held.index(source.gates[0]), sides.find(source.sides)))
    ops: list[Op] = []
    if len(first.sides) > len(sides):
        start = 0 if first.sides[0] == sides else widths[first.sides[0]]
        ops.append({"slice": {"axis": 1 - axis, "start": start, "stop": start + widths[sides]}})
    elif len(first.sides) < len(sides):
        ops.append({"concat": 1 - axis})
        if len(sources) > len(sides):
            pattern = "(gates i) o -> i (gates o)" if axis else "o (gates i) -> (gates o) i"
            ops.append({"rearrange": {"pattern": pattern, "sizes": {"gates": len(held)}}})
    elif len(sources) > 1:
        ops.append({"concat": axis})

    if len(targets) == 1:
        ops += _regrouped([held.index(gate) for gate in wanted], axis)
    if axis != targets[0].axis:
        ops.append("transpose")
    if len(targets) > 1:
        targets.sort(key=lambda target: held.index(target.gates[0]))
        ops.append({"split": targets[0].axis})
    return Link(_parts(sources), _parts(targets), ops)


def _bias_link(sources: Sequence[_Stored], targets: Sequence[_Stored], hidden: int) -> Link:
    """The sources become one vector, whose pieces are laid out as a row for each term of the targets' sums."""
    wanted = [roles for target in targets for roles in target.pieces]
    ops: list[Op] = [{"reshape": [-1]}] if any(len(source.part.shape) != 1 for source in sources) else []
    adds_whole = len(sources) == 2 and len(sources[0].pieces) == len(wanted) and min(map(len, wanted)) == 2
    if adds_whole and sources[0].gates == sources[1].gates:
        held = [roles[0] for roles in sources[0].pieces]
        ops.append("sum")
    else:
        held = [roles[0] for source in sources for roles in source.pieces]
        ops += [{"concat": 0}] * (len(sources) > 1)

    rows = list(zip_longest(*([held.index(role) for role in roles if role in held] for roles in wanted)))
    places = [place for row in rows for place in row]
    unused = [place for place in range(len(held)) if place not in places]
    if blanks := places.count(None):
        ops.append({"pad": {"after": blanks * hidden}})
    padding = iter(range(len(held), len(held) + blanks))
    order = [next(padding) if place is None else place for place in places] + unused
    shift = sources[0].forget_bias - targets[0].forget_bias
    ops += _regrouped(order, 0, [only({"shift": shift}, [held.index("bx.f")], len(order))] if shift else [])
    if unused:
        ops.append({"slice": {"stop": len(places) * hidden}})
    if len(rows) > 1:
        ops += [{"reshape": [len(rows), -1]}, {"sum": 0}]
    if len(targets) > 1:
        ops.append({"split": {"sizes": [len(target.pieces) * hidden for target in targets]}})
    ops += for_each([[{"reshape": list(part.shape)}] if len(part.shape) != 1 else [] for part in _parts(targets)])
    return Link(_parts(sources), _parts(targets), ops)


def _regrouped(order: list[int], axis: int, steps: Sequence[Op] = ()) -> list[Op]:
    """Ops that cut an axis into equal pieces, take any `steps`, and join the pieces in this order."""
    steps = [*steps, {"reorder": order}] if order != sorted(order) else steps
    return [{"split": {"axis": axis, "parts": len(order)}}, *steps, {"concat": axis}] if steps else []


def _parts(tensors: Sequence[_Stored]) -> tuple[Part, ...]:
    return tuple(stored.part for stored in tensors)
