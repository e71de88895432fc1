"""A hypothesis about where some target layers get their weights, and the tensors and ops that it implies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal

from weightport.inference.layers.layer import Layer, Part
from weightport.inference.matches.arrangements import Arrangement, arrangements
from weightport.inference.matches.gates import cell_links
from weightport.inference.matches.links import Link, Op, for_each, reshaped, zeros
from weightport.inference.matches.wiring import Wiring
from weightport.tensors.regions import Shape

Special = Literal["zeros", "leave", "sum", "cell"]

_USUAL_EPSILON = 1e-5
_FOLDED_ROLES = ("weight", "bias", "gain", "offset", "mean", "variance")


@dataclass(frozen=True)
class Match:
    """One side has a single layer. A bias and statistics go the way of their weight."""

    sources: tuple[Layer, ...]
    targets: tuple[Layer, ...]
    wiring: Wiring = field(default_factory=Wiring)
    layout: int = 0
    """Which of `layouts` it takes. For cells, 1 swaps the matrices for the input and the state."""
    shift: int = 0
    """Added to the weight: some norms store their gain less one."""
    special: Special | None = None
    """With no sources, the target gets "zeros" or we "leave" it as it is. Several sources may be added in a "sum".

    A recurrent "cell" has ops of its own.
    """

    @cached_property
    def first(self) -> Layer:
        return min(self.targets, key=lambda layer: layer.position)

    @property
    def is_fused(self) -> bool:
        return len(self.sources) + len(self.targets) > 2

    @property
    def reorders_outputs(self) -> bool:
        wiring = self.wiring
        return bool(
            wiring.oddness and not wiring.window and not self.special and wiring.axis == self.sources[0].output_axis
        )

    @property
    def oddness(self) -> int:
        return self.wiring.oddness + abs(self.shift)

    @cached_property
    def layouts(self) -> list[tuple[Arrangement, ...]]:
        """The ways to arrange the wired weight, with an entry for each target. Empty if it does not fit."""
        shapes = self._wired_shapes()
        axes = self.sources[0].axes if shapes else ""
        options = [
            arrangements(shape, target.shape, axes, target.axes)
            for shape, target in zip(shapes, self.targets, strict=False)
        ]
        if self.wiring.stack > 1:
            options = [tuple(one for one in found if one.keeps_apart(self.wiring.stack)) for found in options]
        if not options or not all(options):
            return []
        # A piece that is not square can be arranged in one way only, and the others are stored like it.
        fewest = min(options, key=len)
        return [tuple(max(found, key=_resembles(model)) for found in options) for model in fewest]

    @property
    def fits(self) -> bool:
        if self.special == "cell":
            source, target = self.sources[0].cell, self.first.cell
            return source is not None and target is not None and source.signature == target.signature
        return self.layout < len(self.layouts)

    @property
    def arrangement(self) -> Arrangement:
        return self.layouts[self.layout][0]

    @property
    def class_key(self) -> tuple[str, ...]:
        """Equal for matches between layers of the same classes, which store their weights in the same ways."""
        return tuple(layer.class_key for layer in (*self.sources[:1], self.targets[0]))

    def arranged_like(self, model: Arrangement) -> Match:
        resembles = _resembles(model)
        layout = max(range(len(self.layouts)), key=lambda index: resembles(self.layouts[index][0]), default=0)
        return self if layout == self.layout else replace(self, layout=layout)

    def rewired(self, **changes: object) -> Match:
        return replace(self, wiring=replace(self.wiring, **changes))  # type: ignore[arg-type]

    @cached_property
    def matrices(self) -> list[Shape]:
        """The shapes in which its sources are wired. A single row joins a table as a row."""
        depth = max(source.depth for source in self.sources)
        merged = 0 if self.wiring.stack > 1 else self.wiring.axis
        return [as_matrix(source, merged, depth) for source in self.sources]

    @cached_property
    def widths(self) -> tuple[int, ...]:
        """Of its pieces."""
        return self.wiring.cut or self._source_widths

    @cached_property
    def links(self) -> tuple[Link, ...]:
        targets = tuple(target.main for target in self.targets)
        sources = tuple(source.main for source in self.sources)
        if self.special == "cell":
            return tuple(cell_links(self.sources[0], self.first, self.wiring.order, swapped=bool(self.layout)))
        if self.special == "sum":
            return (Link(sources, targets, ["sum", *reshaped(sources[0], targets[0])]),)
        if self.special:
            return (Link((), targets, zeros(targets[0].shape) if self.special == "zeros" else []),)
        if self.sources[0].folded_norm:
            return (self._folding_link(),)
        return (self._weight_link(targets), *self._companion_links())

    @cached_property
    def parts(self) -> frozenset[Part]:
        """Those that no other match may use. A cropped source is only read."""
        shared = self.sources if self.wiring.window else ()
        used = {part for link in self.links for part in (*link.sources, *link.targets)}
        return frozenset(used.difference(part for source in shared for part in source.parts.values()))

    @cached_property
    def is_complete(self) -> bool:
        """Whether it uses every tensor of its layers."""
        return all(part in self.parts for layer in (*self.sources, *self.targets) for part in layer.parts.values())

    def _wired_shapes(self) -> list[Shape]:
        wiring, source = self.wiring, self.sources[0] if self.sources else None
        if any(layer.folded_norm for layer in self.sources):
            is_possible = wiring.is_plain and not self.is_fused and self.first.roles == self.sources[0].roles
            return [self.sources[0].shape] if is_possible else []
        if source is None or (wiring.is_plain and not self.is_fused) or self.special:
            return [source.shape] if source else []
        matrices = {resized(matrix, wiring.axis, 0) for matrix in self.matrices}
        if wiring.window:
            widths: Sequence[int] = [wiring.window[1] - wiring.window[0]]
        else:
            widths = (wiring.dealt or self.widths) if len(self.targets) > 1 else [sum(self.widths)]
        is_sound = len(matrices) == 1 and self._divides()
        return [resized(min(matrices), wiring.axis, width) for width in widths] if is_sound else []

    def _divides(self) -> bool:
        wiring = self.wiring
        return (
            sum(wiring.cut) in (0, sum(self._source_widths))
            and not any(width % wiring.source_heads or width % wiring.target_heads for width in self.widths)
            and not any(self.widths[piece] % wiring.head for piece in wiring.paired)
        )

    def _weight_link(self, targets: tuple[Part, ...]) -> Link:
        source = self.sources[0]
        sources = tuple(layer.main for layer in self.sources)
        ops: list[Op] = []
        if "length" in source.parts and not self._keeps_weight_norm:
            sources, ops = (source.parts["length"], *sources), ["weight_norm"]
        if self.is_fused or not self.wiring.is_plain:
            matrix = self.matrices[0]
            if matrix != source.shape:
                ops.append({"reshape": list(resized(matrix, self.wiring.axis, -1))})
            ops += self.wiring.ops(len(matrix), self._source_widths, joins=len(targets) == 1)
        ops += for_each([arrangement.ops() for arrangement in self.layouts[self.layout]])
        return Link(sources, targets, [*ops, {"shift": self.shift}] if self.shift else ops)

    @property
    def _keeps_weight_norm(self) -> bool:
        return "length" in self.targets[0].parts

    @property
    def _source_widths(self) -> tuple[int, ...]:
        return tuple(matrix[self.wiring.axis] for matrix in self.matrices)

    def _folding_link(self) -> Link:
        source, target = self.sources[0], self.first
        assert source.folded_norm is not None
        settings = source.folded_norm.attributes
        epsilon = settings.get("eps", settings.get("epsilon", _USUAL_EPSILON))
        parts = tuple(source.parts[role] for role in _FOLDED_ROLES if role in source.parts)
        fitting = [axis for axis, size in enumerate(source.shape) if size == prod(source.parts["mean"].shape)]
        axis = max(fitting, key=lambda axis: source.axes[axis : axis + 1] == "o", default=0)
        layouts = for_each([self.arrangement.ops(), reshaped(source.parts["mean"], target.parts["bias"])])
        return Link(
            parts, (target.main, target.parts["bias"]), [{"batch_norm": {"epsilon": epsilon, "axis": axis}}, *layouts]
        )

    def _companion_links(self) -> Iterator[Link]:
        for role in (role for role in self.targets[0].parts if role != "weight"):
            sources = {piece: layer.parts[role] for piece, layer in enumerate(self.sources) if role in layer.parts}
            targets = tuple(layer.parts[role] for layer in self.targets if role in layer.parts)
            if sources and len(targets) == len(self.targets) and (link := self._companion_link(sources, targets)):
                yield link

    def _companion_link(self, sources: dict[int, Part], targets: tuple[Part, ...]) -> Link | None:
        parts, sizes = tuple(sources.values()), [prod(target.shape) for target in targets]
        is_wired = self.is_fused or (not self.wiring.is_plain and self.wiring.axis == self.sources[0].output_axis)
        if not is_wired or any(prod(part.shape) != self._source_widths[piece] for piece, part in sources.items()):
            is_whole = not self.is_fused and sizes == [prod(parts[0].shape)]
            return Link(parts, targets, reshaped(parts[0], targets[0])) if is_whole else None
        shapes = self._wired_shapes()
        if sizes != [shape[self.wiring.axis] for shape in shapes]:
            return None
        absent = [piece for piece in range(len(self.sources)) if piece not in sources]
        ops: list[Op] = [{"reshape": [-1]}] if len(parts[0].shape) != 1 else []
        ops += self.wiring.ops(1, self._source_widths, len(targets) == 1, absent)
        reshapes: list[list[Op]] = [[{"reshape": list(t.shape)}] if len(t.shape) != 1 else [] for t in targets]
        return Link(parts, targets, ops + for_each(reshapes))


def as_matrix(layer: Layer, axis: int, depth: int = 0) -> Shape:
    """The shape in which a weight is wired along its first or last axis: axes for heads are merged into that one."""
    shape, depth = layer.shape or (1,), depth or layer.depth
    if depth == len(shape):
        return shape
    if depth == 1:
        return (layer.size,)
    return (prod(shape[:-1]), shape[-1]) if axis == 0 else (shape[0], prod(shape[1:]))


def input_width(layer: Layer) -> int:
    """How many features or channels it reads."""
    if len(layer.axes) > 2:
        return layer.shape[layer.axes.index("i")]
    return layer.size // (as_matrix(layer, layer.output_axis)[layer.output_axis] or 1)


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:-1], length) if axis else (length, *shape[1:])


def _resembles(model: Arrangement) -> Callable[[Arrangement], tuple[bool, ...]]:
    def resembles(other: Arrangement) -> tuple[bool, ...]:
        same_flip = bool(other.flipped) == bool(model.flipped)
        return other == model, same_flip, other.order == model.order, other.transposes == model.transposes

    return resembles
