"""How likely a match is before anything is run. Costs are on one scale, where 3 is about what a name is worth."""

from collections.abc import Sequence
from math import prod

from weightport.inference.layers import naming
from weightport.inference.layers.layer import Layer, words_of
from weightport.inference.matches.candidates import input_key, is_bias
from weightport.inference.matches.match import Match

_USUAL_FUSIONS = ({"query", "key", "value"}, {"key", "value"}, {"gate", "up"})


def implausibility(match: Match) -> float:
    """What speaks against a match, apart from its place and how alike its names are."""
    if not match.sources:
        return 5.0 if match.special == "zeros" else 9.0
    if match.special == "cell":
        return 0.0
    source, target = match.sources[0], match.targets[0]
    sides = (match.sources, match.targets)
    families = {_family(source), _family(target)} - {None}
    has_other_rank = max(layer.depth for layer in match.sources) != target.depth
    is_loose_vector = source.is_loose and source.rank < 2
    ours, theirs = (_parts_of_attention(words_of(side)) for side in sides)
    against = {
        "another kind of layer": 3 * (len(families) > 1),
        "a loose vector for a layer": (1 + bool(source.taken_from)) * (is_loose_vector and not target.is_loose),
        "other companions": 0.7 * len(source.roles ^ target.roles) * (not target.is_loose),
        "another rank": (0.5 if target.is_loose else 1.5) * has_other_rank,
        "fused": (0.5 + (target.rank < 2 and not is_bias(source))) * match.is_fused + 2 * (match.special == "sum"),
        "pieces with different inputs": sum(len(set(map(input_key, side))) - 1 for side in sides),
        "fused along its inputs": 2 * (match.is_fused and match.wiring.axis != source.output_axis),
        "a bias of another size": 3 * any(_differ_in(role, match) for role in target.parts),
        "inputs for outputs": (2.5 if source.kind and target.kind else 1) * _is_backwards(match),
        "vectors for a matrix": 3 * (target.rank > 1 and len(source.shape) < 2),
        "named as other parts of attention": 3 * bool(ours and theirs and ours != theirs),
        "cropped": 4 * bool(match.wiring.window),
    }
    is_named_alike = ours == theirs and bool(ours - {"out"})
    return sum(against.values()) - 1.5 * (is_named_alike or any(map(_is_usual_fusion, sides)))


def likeness(match: Match) -> float:
    """How alike the names on the two sides are, from 0 to 1."""
    return naming.likeness(words_of(match.sources), words_of(match.targets))


def _parts_of_attention(words: frozenset[str]) -> frozenset[str]:
    return words & _USUAL_FUSIONS[0] or words & {"out"}


def _is_usual_fusion(layers: Sequence[Layer]) -> bool:
    if len(layers) > 1 and len({naming.unnumbered(layer.name) for layer in layers}) == 1:
        return all(layer.is_loose and len(layer.shape) > 1 for layer in layers)  # Rows of one table.
    return any(len(layers) == len(pieces) and pieces <= words_of(layers) for pieces in _USUAL_FUSIONS)


def _differ_in(role: str, match: Match) -> bool:
    sides = (match.sources, match.targets)
    if match.wiring.window or match.special or not all(role in layer.parts for side in sides for layer in side):
        return False
    return len({sum(prod(layer.parts[role].shape) for layer in side) for side in sides}) > 1


def _is_backwards(match: Match) -> bool:
    """Whether it fits only against what is known of both layers' axes."""
    source, target = match.sources[0], match.targets[0]
    if source.depth != 2 or target.depth != 2 or not (source.axes and target.axes):
        return False
    return all(layout[0].transposes == (source.axes == target.axes) for layout in match.layouts)


def _family(layer: Layer) -> str | None:
    kind = layer.kind or ""
    return next((family for family in ("norm", "conv", "linear", "embedding") if family in kind), None)
