"""Every match that shapes allow for a target layer."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import combinations

from weightport.inference.layers import naming
from weightport.inference.layers.layer import Layer
from weightport.inference.matches.match import Match, as_matrix, input_width
from weightport.inference.matches.wiring import Wiring

Bundle = tuple[Layer, ...]
"""Layers that could be the pieces of one fused layer."""

_MOST_PIECES = 4
_NEIGHBOURHOOD = 8
_MOST_SIBLINGS = 16
_MOST_PADDING = 0.1


class Candidates:
    def __init__(self, sources: Sequence[Layer], targets: Sequence[Layer]) -> None:
        self._cells = [layer for layer in sources if layer.cell]
        sources, targets = ([layer for layer in side if not layer.cell] for side in (sources, targets))
        self._sources = [*sources, *(single for layer in sources for single in layer.detached.values())]
        self._by_size: dict[int, list[Layer]] = {}
        for layer in self._sources:
            self._by_size.setdefault(layer.size, []).append(layer)
        self._source_bundles: dict[int, list[Bundle]] = {}
        for bundle in _bundles(self._sources):
            self._source_bundles.setdefault(sum(layer.size for layer in bundle), []).append(bundle)
        self._target_bundles: dict[Layer, list[Bundle]] = {}
        for bundle in _bundles(targets):
            for layer in bundle:
                self._target_bundles.setdefault(layer, []).append(bundle)
        self._matrices = [layer for layer in sources if layer.rank > 1]
        self._readers: dict[Hashable, list[Layer]] = defaultdict(list)
        for layer in self._matrices:
            self._readers[input_key(layer)].append(layer)
        self._widths = set(map(input_width, self._matrices))
        self._options: dict[Layer, list[Match]] = {}

    def options(self, target: Layer) -> list[Match]:
        """The matches that fit, with pieces in their given order and the most usual layout."""
        if target not in self._options:
            if target.cell:
                found = [Match((cell,), (target,), special="cell") for cell in self._cells]
            else:
                found = [*self._whole(target), *self._joined(target), *self._split(target), *self._cropped(target)]
            fitting = [match for match in found if _same_nature(match) and match.fits]
            self._options[target] = fitting if target.cell and fitting else [*fitting, *self._made_up(target)]
        return self._options[target]

    def is_ambiguous(self, source: Layer) -> bool:
        """Whether a layer can be right in itself and wrong in its place: it has siblings, or may hold pieces."""
        if source.rank < 2 or source.kind == "embedding":
            return source.is_loose
        return len(self._readers[input_key(source)]) > 1 or self.may_be_fused(source)

    def may_be_fused(self, source: Layer) -> bool:
        """Whether its output is three times its input, or else is read by no layer and is wide or read in halves."""
        inputs = input_width(source)
        outputs = source.size // (inputs or 1)
        nearby = self._widths_near(source) if source.depth == 2 and not source.is_loose else set()
        read = nearby if source.call and nearby else self._widths
        is_wide = outputs == 3 * inputs or (inputs < outputs <= 16 * inputs and outputs not in read)
        is_halved = outputs not in nearby and outputs / 2 in nearby
        return (is_wide or is_halved) and not source.is_table and "head" not in source.words

    def _widths_near(self, source: Layer) -> set[int]:
        """Of the inputs of the layers that run next or, where nothing ran, of its siblings."""
        if source.call is None:
            return {
                input_width(layer) for layer in self._readers[input_key(source)][:_MOST_SIBLINGS] if layer is not source
            }
        start = bisect_right(self._matrices, source.position, key=lambda layer: layer.position)
        return set(map(input_width, self._matrices[start : start + _NEIGHBOURHOOD // 2]))

    def _whole(self, target: Layer) -> Iterator[Match]:
        for source in self._by_size.get(target.size, ()):
            yield Match((source,), (target,), Wiring(source.output_axis))

    def _joined(self, target: Layer) -> Iterator[Match]:
        for bundle in self._source_bundles.get(target.size, ()):
            yield from _fusions(bundle, (target,))

    def _split(self, target: Layer) -> Iterator[Match]:
        for bundle in self._target_bundles.get(target, ()):
            for source in self._by_size.get(sum(layer.size for layer in bundle), ()):
                yield from _fusions((source,), bundle)

    def _cropped(self, target: Layer) -> Iterator[Match]:
        """A shorter position table, a padded vocabulary, or one of the biases of a fused layer."""
        for source in self._sources:
            if source.size == target.size or source.depth != target.depth or source.depth > 2:
                continue
            axis = 0 if source.kind == "embedding" or source.is_loose else source.output_axis
            width = as_matrix(source, axis)[axis]
            kept, left_over = divmod(target.size * width, source.size or 1)
            if kept and not left_over:
                for start in _starts(source, target, width, kept):
                    yield Match((source,), (target,), Wiring(axis, window=(start, start + kept)))

    def _made_up(self, target: Layer) -> Iterator[Match]:
        if target.is_loose and target.rank == 1:
            for bundle in self._source_bundles.get(2 * target.size, ()):
                if len(bundle) == 2 and all(is_bias(layer) and layer.size == target.size for layer in bundle):
                    yield Match(bundle, (target,), special="sum")
        if is_bias(target):
            yield Match((), (target,), special="zeros")
        yield Match((), (target,), special="leave")


def input_key(layer: Layer) -> Hashable:
    """Equal for layers that read the same activation or, where nothing ran, that have the same parent."""
    layer = layer.taken_from or layer
    if layer.call and layer.call.inputs:
        return id(next(iter(layer.call.inputs.values())))
    return naming.parent_of(layer.name)


def is_bias(layer: Layer) -> bool:
    return naming.split_role(layer.main.address)[1] == "bias" or (
        layer.taken_from is not None and layer.name.endswith("bias")
    )


def _same_nature(match: Match) -> bool:
    source, target = match.sources[0], match.targets[0]
    may_reshape = source.is_loose or target.is_loose
    return source.main.kind == target.main.kind and (may_reshape or (source.rank < 2) == (target.rank < 2))


def _bundles(layers: Iterable[Layer]) -> Iterator[Bundle]:
    """Groups of neighbours that have the same parent or the same input, in their given order."""
    families: dict[Hashable, list[Layer]] = {}
    for layer in layers:
        if (
            layer.size
            and layer.main.is_float
            and (len(layer.shape) > 1 or layer.is_loose)
            and "length" not in layer.parts
        ):
            whole = layer.taken_from or layer
            parent = naming.parent_of(whole.name)
            for key in dict.fromkeys((parent, parent if whole.is_loose else input_key(layer))):
                families.setdefault((key, len(layer.shape)), []).append(layer)
    seen: set[Bundle] = set()
    for family in families.values():
        for start, first in enumerate(family):
            later = [layer for layer in family[start + 1 : start + _NEIGHBOURHOOD] if _could_adjoin(first, layer)]
            for count in range(1, _MOST_PIECES):
                for others in combinations(later, count):
                    if (bundle := (first, *others)) not in seen:
                        seen.add(bundle)
                        yield bundle


def _could_adjoin(first: Layer, second: Layer) -> bool:
    if first.rank < 2 or second.rank < 2:
        return is_bias(first) == is_bias(second) and (first.rank == second.rank or first.shape[-1] == second.shape[-1])
    return first.shape[1:] == second.shape[1:] or first.shape[0] == second.shape[0]


def _axes(source: Layer) -> list[int]:
    """Its axis for outputs, and then the other."""
    return [source.output_axis, -1 - source.output_axis] if source.depth == 2 else [source.output_axis]


def _fusions(sources: Bundle, targets: Bundle) -> Iterator[Match]:
    """Along the first axis that fits, and the second too if nothing says which is the source's outputs."""
    source = sources[0]
    for stack in dict.fromkeys((_stack_size(sources, targets), 1)):
        matches = (Match(sources, targets, _wiring(source, targets, axis, stack)) for axis in _axes(source))
        fitting = (match for match in matches if match.fits)
        if first := next(fitting, None):
            yield first
            if not source.kind and source.shape[-2 if stack > 1 else 0] == source.shape[-1]:
                yield from fitting
            return


def _stack_size(sources: Bundle, targets: Bundle) -> int:
    """How many matrices each target holds, if they seem to be fused one by one, or else 1."""

    def are_stacks(layers: Bundle) -> bool:
        return all(len(layer.shape) == 3 and layer.depth == 2 and layer.shape[0] == count for layer in layers)

    count = targets[0].shape[0] if targets[0].shape else 1
    # Stacks that end alike may be plain matrices with an axis for heads, and those are mostly fused in blocks.
    is_dealt = len(sources[0].shape) == 2 and len({target.shape[-1:] for target in targets}) > 1
    return count if are_stacks(targets) and (are_stacks(sources) or is_dealt) else 1


def _wiring(source: Layer, targets: Bundle, axis: int, stack: int) -> Wiring:
    heads = 1 if axis else stack
    if len(targets) == 1:
        return Wiring(axis, target_heads=heads, stack=stack)
    width = as_matrix(source, 0 if stack > 1 else axis)[axis]
    cut = tuple(target.size * width // source.size for target in targets)
    return Wiring(axis, cut, source_heads=heads, stack=stack)


def _starts(source: Layer, target: Layer, width: int, kept: int) -> Sequence[int]:
    if source.rank < 2:
        is_piece = (
            source.taken_from is not None and target.is_loose and width // kept <= _MOST_PIECES and not width % kept
        )
        return range(0, width, kept) if is_piece else ()
    is_table = all(layer.kind == "embedding" or layer.is_loose for layer in (source, target))
    if not is_table and abs(width - kept) > _MOST_PADDING * width:
        return ()
    # Some models keep their first rows for padding, and count positions from 1 or 2.
    return [start for start in (0, 2, 1) if start + kept <= width and is_table] or [0]
