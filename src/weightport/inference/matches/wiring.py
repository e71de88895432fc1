"""What happens along one axis of a weight on its way: cutting, joining, interleaving, rotary pairs, cropping."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from weightport.inference.matches.links import Op, only


@dataclass(frozen=True)
class Wiring:
    """The sources are read as a row of pieces, which are reordered and then joined or handed to several targets."""

    axis: int = 0
    """0 or -1."""
    cut: tuple[int, ...] = ()
    """The widths of the pieces, unless each source is one."""
    dealt: tuple[int, ...] = ()
    """The widths of the targets, if there are several and one holds more than a piece."""
    source_heads: int = 1
    """Above 1, the source holds its pieces head by head: q, k and v of the first head, then those of the second."""
    target_heads: int = 1
    order: tuple[int, ...] = ()
    """The order in which pieces that were cut are joined again."""
    pairs: tuple[int, int] | None = None
    """Each head is read as a matrix of this shape and transposed: (2, n) interleaves its halves, (n, 2) undoes that."""
    paired: tuple[int, ...] = (0,)
    """The pieces to which that happens."""
    span: tuple[int, int] | None = None
    """If only part of each head is read so, the size of a head and the start of that part."""
    window: tuple[int, int] | None = None
    """The start and stop of what is kept. Past the end come zeros."""
    stack: int = 1
    """Above 1, how many matrices lie one below the other, for experts or heads. Each is wired and arranged alone."""

    @property
    def is_plain(self) -> bool:
        return not (self.cut or self.pairs or self.window or self.target_heads > 1)

    @property
    def head(self) -> int:
        """The size of the heads whose pairs are reordered."""
        return self.span[0] if self.span else prod(self.pairs or ())

    @property
    def oddness(self) -> int:
        """How many unusual things it does."""
        return sum(map(bool, (self.source_heads > 1, self.target_heads > 1, self.order, self.pairs, self.window)))

    def ops(self, rank: int, widths: Sequence[int], joins: bool, absent: Collection[int] = ()) -> list[Op]:
        """The ops for sources of this rank and these widths. Zeros stand in for those that are `absent`."""
        axis_ops = _AxisOps(rank, self.axis % rank)
        if self.window:
            return axis_ops.crop(*self.window, widths[0])
        present = [piece for piece in range(len(widths)) if piece not in absent]
        gaps = [(piece, widths[piece]) for piece in sorted(absent)]
        ops: list[Op] = []
        if self.cut:
            ops = axis_ops.join(present, gaps) + axis_ops.split(self.cut, self.source_heads)
            present, gaps = list(range(len(self.cut))), []
        if self.pairs and (members := [place for place, piece in enumerate(present) if piece in self.paired]):
            ops.append(only(axis_ops.swap(self.pairs, self.span), members, len(present)))
        if len(self.cut or widths) > 1 and (joins or self.dealt):
            ops += axis_ops.join(present, gaps, self.target_heads, self.order)
        return ops + axis_ops.split(self.dealt, heads=1) if self.dealt else ops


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

    def swap(self, pairs: tuple[int, int], span: tuple[int, int] | None) -> Op:
        if span is None:
            return self._rearrange("(heads a b)", "(heads b a)", a=pairs[0], b=pairs[1])
        size, start = span
        arguments = {"axis": self.axis, "size": size, "start": start, "stop": start + prod(pairs)}
        return {"interleave" if pairs[0] == 2 else "deinterleave": arguments}

    def join(
        self, pieces: Sequence[int], gaps: Sequence[tuple[int, int]], heads: int = 1, order: Sequence[int] = ()
    ) -> list[Op]:
        """`gaps` are the places and widths of absent pieces."""
        axis = self.axis + (heads > 1)
        ops: list[Op] = []
        for gap, width in gaps:
            before = sum(piece < gap for piece in pieces)
            pad = {"pad": {"axis": axis, "after" if before else "before": width // heads}}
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
