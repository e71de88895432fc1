"""What happens along one axis of a weight on its way: cutting, joining, interleaving, rotary pairs, cropping."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from weightport.inference.matches.arrangements import Op

_FIRST_ARGUMENTS = {"rearrange": "pattern", "reshape": "shape", "transpose": "axes", "flip": "axes"}


@dataclass(frozen=True)
class Wiring:
    """The sources are read as a row of pieces, which are reordered and then joined or handed to several targets."""

    axis: int = 0
    """0 or -1."""
    cut: tuple[int, ...] = ()
    """The widths of the pieces of a single source. Otherwise each source is a piece."""
    source_heads: int = 1
    """Above 1, the source holds its pieces head by head: q, k and v of the first head, then those of the second."""
    target_heads: int = 1
    order: tuple[int, ...] = ()
    """The order in which a single source's pieces are joined again."""
    pairs: tuple[int, int] | None = None
    """Each head is read as a matrix of this shape and transposed: (2, n) interleaves its halves, (n, 2) undoes that."""
    paired: tuple[int, ...] = (0,)
    """The pieces to which that happens."""
    window: tuple[int, int] | None = None
    """The start and stop of what is kept. Past the end come zeros."""

    @property
    def is_plain(self) -> bool:
        return not (self.cut or self.pairs or self.window or self.target_heads > 1)

    @property
    def oddness(self) -> int:
        """How many unusual things it does."""
        return sum(map(bool, (self.source_heads > 1, self.target_heads > 1, self.order, self.pairs, self.window)))

    def ops(self, rank: int, widths: Sequence[int], joins: bool, absent: Collection[int] = ()) -> list[Op]:
        """The ops for sources of this rank and these widths. Zeros stand in for those that are `absent`."""
        axis_ops = _AxisOps(rank, self.axis % rank)
        if self.window:
            return axis_ops.crop(*self.window, widths[0])
        present = [piece for piece in range(len(self.cut or widths)) if piece not in absent]
        ops = axis_ops.split(self.cut, self.source_heads) if self.cut else []
        if self.pairs and (members := [place for place, piece in enumerate(present) if piece in self.paired]):
            ops.append(only(axis_ops.swap(*self.pairs), members, len(present)))
        if not joins or len(self.cut or widths) == 1:
            return ops
        heads = self.target_heads
        gaps = [(piece, widths[piece] // heads) for piece in sorted(absent)]
        return ops + axis_ops.join(present, gaps, heads, self.order)


def only(op: Op, members: Sequence[int], count: int) -> Op:
    """An op that applies to just these members of a group of `count`."""
    if len(members) == count:
        return op
    name, arguments = (op, {}) if isinstance(op, str) else next(iter(op.items()))
    named = arguments if isinstance(arguments, dict) else {_FIRST_ARGUMENTS[name]: arguments}
    return {name: {**named, "only": list(members)}}


@dataclass(frozen=True)
class _AxisOps:
    """Writes ops on one axis of tensors of one rank."""

    rank: int
    axis: int

    def crop(self, start: int, stop: int, width: int) -> list[Op]:
        if stop > width:
            return [{"pad": {"axis": self.axis, "size": stop}}]
        return [{"slice": {"axis": self.axis, "start": start, "stop": stop}}]

    def split(self, widths: Sequence[int], heads: int) -> list[Op]:
        sizes = {"parts": len(widths)} if len(set(widths)) == 1 else {"sizes": [width // heads for width in widths]}
        if heads == 1:
            return [{"split": {"axis": self.axis, **sizes}}]
        split = {"split": {"axis": self.axis + 1, **sizes}}
        return [self._rearrange("(heads d)", "heads d", heads=heads), split, self._rearrange("heads d", "(heads d)")]

    def swap(self, rows: int, columns: int) -> Op:
        return self._rearrange("(heads a b)", "(heads b a)", a=rows, b=columns)

    def join(
        self, pieces: Sequence[int], gaps: Sequence[tuple[int, int]], heads: int, order: Sequence[int]
    ) -> list[Op]:
        axis = self.axis + (heads > 1)
        ops: list[Op] = []
        for gap, width in gaps:
            before = sum(piece < gap for piece in pieces)
            pad = {"pad": {"axis": axis, "after" if before else "before": width}}
            ops.append(only(pad, [max(before - 1, 0)], len(pieces)))
        if order:
            ops.append({"reorder": list(order)})
        if len(pieces) > 1:
            ops.append({"concat": axis})
        if heads == 1:
            return ops
        return [self._rearrange("(heads d)", "heads d", heads=heads), *ops, self._rearrange("heads d", "(heads d)")]

    def _rearrange(self, before: str, after: str, **sizes: int) -> Op:
        others = "" if self.rank == 1 else "i" if self.rank == 2 else "..."
        sides = [f"{others} {side}" if self.axis else f"{side} {others}" for side in (before, after)]
        pattern = " -> ".join(side.strip() for side in sides)
        return {"rearrange": {"pattern": pattern, "sizes": sizes} if sizes else pattern}
