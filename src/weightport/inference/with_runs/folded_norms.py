"""A port for inference often has no BatchNorm: each is folded into the layer before it, or to a scale and shift."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod

from weightport.inference.layers.layer import Layer, numbered

_NORM_ROLES = {"gain": "weight", "offset": "bias", "mean": "mean", "variance": "variance"}


def with_norms_folded(sources: Sequence[Layer], targets: Sequence[Layer]) -> list[Layer]:
    """The source's layers with their BatchNorms folded, as far as the target lacks the vectors to hold them."""
    norms = [layer for layer in sources if layer.call and layer.parts.keys() == set(_NORM_ROLES.values())]
    if not norms or any(layer.kind == "batch_norm" or "mean" in layer.parts for layer in targets):
        return list(sources)
    sizes = {norm.size for norm in norms}
    lacking = (_vector_elements(sources, sizes) - _vector_elements(targets, sizes)) / sum(norm.size for norm in norms)
    # Of a norm's four vectors, a scale and shift keep two. A layer before it keeps one at most, as its bias.
    if lacking < 1.5:
        return list(sources)
    makers = {
        id(output): layer
        for layer in sources
        if layer.call and layer.rank > 1 and not layer.is_loose and lacking > 2.5
        for output in layer.call.outputs.values()
    }
    folded: dict[Layer, Layer | None] = {}
    for norm in norms:
        assert norm.call is not None
        before = makers.pop(id(next(iter(norm.call.inputs.values()), None)), None)
        if before is None:
            folded[norm] = replace(norm, folded_norm=norm.call)
        else:
            parts = {**before.parts, **{role: norm.parts[own] for role, own in _NORM_ROLES.items()}}
            folded |= {before: replace(before, parts=parts, folded_norm=norm.call), norm: None}
    return numbered(filter(None, (folded.get(layer, layer) for layer in sources)))


def _vector_elements(layers: Iterable[Layer], sizes: set[int]) -> int:
    """In the vectors of these sizes."""
    shapes = [part.shape for layer in layers for part in layer.parts.values() if part.is_float]
    return sum(prod(shape) for shape in shapes if prod(shape) in sizes and prod(shape) in shape)
