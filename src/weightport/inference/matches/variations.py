"""Other ways in which the same layers could be matched."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from weightport.inference.matches.match import Match


def other_layouts(match: Match) -> Iterator[Match]:
    """In every other layout."""
    if not match.special:
        yield from (replace(match, layout=layout) for layout in range(len(match.layouts)) if layout != match.layout)


def other_orders(match: Match) -> Iterator[Match]:
    """With its pieces in every other order."""
    if match.special:
        return
    for order in list(permutations(range(len(match.widths))))[1:]:
        if len(match.sources) > 1:
            sources = tuple(match.sources[piece] for piece in order)
            paired = tuple(sorted(map(order.index, match.wiring.paired))) if match.wiring.pairs else (0,)
            yield replace(match, sources=sources).rewired(paired=paired)
        elif len(match.targets) > 1:
            targets = tuple(match.targets[piece] for piece in order)
            yield replace(match, targets=targets).rewired(cut=tuple(match.widths[piece] for piece in order))
        else:
            yield match.rewired(order=order)


def cuts(match: Match) -> Iterator[tuple[int, ...]]:
    """The pieces that a layer might consist of when both sides keep it fused."""
    if match.wiring.cut or match.is_fused or match.special or match.sources[0].depth != 2:
        return
    width = sum(match.widths)
    inputs = match.sources[0].size // width
    if width > inputs:
        yield from ((width // count,) * count for count in (3, 2) if width % count == 0)
    if inputs < width < 3 * inputs and (width - inputs) % 2 == 0:
        yield (inputs, (width - inputs) // 2, (width - inputs) // 2)
