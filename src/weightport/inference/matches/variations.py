"""Other ways in which the same layers could be matched."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import permutations

from weightport.inference.layers.layer import GATES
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
        if len(match.widths) > max(len(match.sources), len(match.targets)):
            yield match.rewired(order=order)
        elif len(match.sources) > 1:
            sources = tuple(match.sources[piece] for piece in order)
            paired = tuple(sorted(map(order.index, match.wiring.paired))) if match.wiring.pairs else (0,)
            yield replace(match, sources=sources).rewired(paired=paired)
        else:
            targets = tuple(match.targets[piece] for piece in order)
            yield replace(match, targets=targets).rewired(cut=tuple(match.widths[piece] for piece in order))


def other_gates(match: Match) -> Iterator[Match]:
    """A cell with its gates in every order, and with input and state swapped where shapes allow."""
    source, target = match.sources[0].cell, match.first.cell
    if source and target:
        own = source if source.is_handwritten else target
        is_joint = sum(leaf.is_matrix for leaf in own.leaves.values()) == 1
        may_swap = own.is_handwritten and (own.inputs == own.hidden or is_joint)
        for order in permutations(range(len(GATES[own.kind]))):
            for layout in range(1 + may_swap):
                yield replace(match, layout=layout).rewired(order=order)


def cut_open(match: Match) -> Iterator[Match]:
    """With a layer that both sides keep fused cut into the pieces that it might consist of."""
    if match.special or match.sources[0].depth != 2 or len(match.widths) > max(len(match.sources), len(match.targets)):
        return
    if match.is_fused:
        yield from halved(match)
        return
    width = sum(match.widths)
    inputs = match.sources[0].size // width
    if width > inputs:
        yield from (match.rewired(cut=(width // count,) * count) for count in (3, 2) if width % count == 0)
    if inputs < width < 3 * inputs and (width - inputs) % 2 == 0:
        shared = (width - inputs) // 2  # Keys and values have fewer heads than queries.
        yield from (match.rewired(cut=cut) for cut in ((inputs, shared, shared), (shared, shared, inputs)))


def halved(match: Match) -> Iterator[Match]:
    """With one of its one or two pieces cut in half, as keys and values would be."""
    widths = match.widths
    dealt = widths if len(match.targets) > 1 else ()
    if len(widths) > 2 or match.wiring.order or match.wiring.pairs:
        return
    for place, width in enumerate(widths):
        if width % 2 == 0 and all(width <= 2 * other for other in widths):
            yield match.rewired(cut=(*widths[:place], width // 2, width // 2, *widths[place + 1 :]), dealt=dealt)
