"""What headers alone leave open about a match. A match with any doubt is a guess."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

from weightport.inference.layers.layer import Cell, Layer, words_of
from weightport.inference.layers.side import Side
from weightport.inference.matches.arrangements import Arrangement
from weightport.inference.matches.candidates import Candidates
from weightport.inference.matches.findings import MOST_ALTERNATIVES, Finding
from weightport.inference.matches.match import Match, input_width
from weightport.inference.matches.variations import other_layouts, other_orders
from weightport.inference.without_runs.gains import Gains
from weightport.inference.without_runs.pairing import Choice

_UPSAMPLING = {"transpose", "deconv", "up", "upsample", "upscale", "tr", "t", "decoder"}
_UNDECIDED = "other tensors fit as well, and the names do not decide"
_RECURRENT = re.compile(r"(^|[._])(ih|hh|lstm|gru|rnn|recurrent)", re.IGNORECASE)


class Doubts:
    def __init__(self, choices: Sequence[Choice], sources: Sequence[Layer], source: Side, target: Side) -> None:
        self._choices, self._candidates = choices, Candidates(sources, ())
        self._conventions, self._gains = (source.convention, target.convention), Gains.of(source, target)
        self._lengths = {length for layer in sources if layer.rank < 2 for length in layer.shape}
        self._lengths |= {layer.shape[layer.output_axis] for layer in sources if layer.rank > 1}
        self._has_kernels = any(layer.depth > 2 for layer in sources)
        tables = [layer for layer in sources if layer.rank > 1 and layer.words & {"position", "relative"}]
        is_rotary = any(layer.words & {"rope", "rotary", "freq", "freqs"} for layer in sources)
        # The image tower of a model may have a table of positions while its text tower rotates.
        self._towers_with_tables = {"vision" in table.words for table in tables if not is_rotary}
        self._styles, self._lost_norms = _styles(choices), _sizes_of_lost_norms(choices, sources)
        self._holders = {layer: c.match for c in choices for layer in (*c.match.sources, *c.match.targets)}
        self._known: dict[Match, list[str]] = {}

    def findings(self) -> list[Finding]:
        return [self._finding(choice) for choice in self._choices]

    def _finding(self, choice: Choice) -> Finding:
        first = choice.first or choice.match
        if first not in self._known:
            self._known[first] = list(self._doubts(self._styled(first), choice))
        match = replace(self._styled(choice.match), shift=self._gains.shift(first))
        if not self._known[first]:
            return Finding(match, "Settled by shapes and names." if choice.rivals else "Settled: nothing else fits.")
        rivals = (rival for rival in choice.rivals if first.first in rival.targets and not self._outnames(first, rival))
        layouts = () if self._knows_layout(match) else other_layouts(match)
        shifts = [replace(match, shift=0 if match.shift else 1)] if self._gains.is_in_doubt(first) else []
        others = islice(chain(shifts, other_orders(match), map(self._styled, rivals), layouts), MOST_ALTERNATIVES)
        return Finding(match, f"Guessed: {'; '.join(self._known[first])}.", True, list(others))

    def _doubts(self, match: Match, choice: Choice) -> Iterator[str]:
        if not match.sources:
            yield "nothing in the source fits it"
            return
        source, target = match.sources[0], match.first
        is_same = (source.series, source.shape) == (target.series, target.shape) and len(set(self._conventions)) == 1
        is_open = choice.has_more_rivals or not all(self._outnames(match, rival) for rival in choice.rivals)
        if source.cell and target.cell:
            yield from _doubts_of_cells(source.cell, target.cell, is_open=is_open and not is_same)
            return
        has_pieces = match.is_fused or (not is_same and self._may_hide_pieces(source))
        doubts = {
            _UNDECIDED: is_open and not is_same,
            "only a run shows the order of the pieces": has_pieces,
            "the shapes allow several layouts": not self._knows_layout(match),
            "only a run shows which part is meant": bool(match.wiring.window),
            "queries and keys may need their rotary pairs reordered": self._may_be_rotary(match),
            "its inputs may be flattened in another order": not is_same and self._may_read_an_image(source),
            "by the values, one side may store its gains less 1": self._gains.is_in_doubt(match),
            "a BatchNorm that the target lacks may have to be folded in": bool(self._lost_norms & set(source.shape)),
            "its bias has no counterpart": not match.is_complete and not is_same and not target.is_loose,
        }
        yield from (doubt for doubt, applies in doubts.items() if applies)

    def _outnames(self, match: Match, rival: Match) -> bool:
        """Whether some word speaks for the match and none for its rival, which would trade places with another."""
        own, other = _shared_words(match.sources, match.targets), _shared_words(rival.sources, rival.targets)
        held = (self._holders.get(layer) for layer in (*rival.sources, *rival.targets))
        partner = next((found for found in held if found and found.first is not match.first), None)
        if partner is None or own > other:
            return own > other
        if _keeps_name(match) and _keeps_name(partner) and not _keeps_name(rival):
            return True  # Words leave out the numbers that tell ln_1 from ln_2.
        traded = _shared_words(match.sources, partner.targets) + _shared_words(partner.sources, match.targets)
        return own + _shared_words(partner.sources, partner.targets) > traded

    def _styled(self, match: Match) -> Match:
        """Square matrices are stored as the other matrices of their class are."""
        return match.arranged_like(self._styles[match.class_key]) if match.class_key in self._styles else match

    def _knows_layout(self, match: Match) -> bool:
        if match.special or len(match.layouts) <= 1:
            return True
        source, target = match.sources[0], match.first
        if source.is_loose or target.is_loose or source.depth != target.depth:
            return False
        if source.depth == 2:
            return match.class_key in self._styles or bool(source.kind and target.kind)
        # A plain convolution is laid out in one way in each framework, and seldom do two of those fit the same shapes.
        sides = zip(self._conventions, (source, target), strict=True)
        has_conventions = all(convention or layer.axes.endswith("o") for convention, layer in sides)
        is_convolution = bool(source.kind or target.kind) or "convolution" in source.words | target.words
        is_plain = is_convolution and not any(map(_may_be_transposed, (source, target)))
        return is_plain and (has_conventions or len(set(source.shape)) >= 3)

    def _may_hide_pieces(self, source: Layer) -> bool:
        is_recurrent = bool(_RECURRENT.search(source.main.address))
        is_named_so = len(source.words & {"query", "key", "value", "gate", "up"}) > 1
        return is_recurrent or is_named_so or (source.depth == 2 and self._candidates.may_be_fused(source))

    def _may_be_rotary(self, match: Match) -> bool:
        named = words_of((*match.sources, *match.targets))
        has_table = ("vision" in match.sources[0].words) in self._towers_with_tables
        return bool(named & {"query", "key"}) and not has_table

    def _may_read_an_image(self, source: Layer) -> bool:
        return (
            self._has_kernels and source.depth == 2 and not source.is_loose and input_width(source) not in self._lengths
        )


def _doubts_of_cells(source: Cell, target: Cell, *, is_open: bool) -> Iterator[str]:
    doubts = {
        _UNDECIDED: is_open,
        "only a run shows the order of the gates": source.is_handwritten or target.is_handwritten,
        "the target has no place for a bias": not source.roles <= target.roles,
    }
    return (doubt for doubt, applies in doubts.items() if applies)


def _may_be_transposed(convolution: Layer) -> bool:
    return convolution.kind == "conv_transpose" if convolution.kind else bool(convolution.words & _UPSAMPLING)


def _styles(choices: Sequence[Choice]) -> dict[tuple[str, ...], Arrangement]:
    """For each sort of match between matrices, the arrangement that shapes force on some and forbid to none."""
    forced: dict[tuple[str, ...], dict[bool, Arrangement]] = {}
    for match in (choice.match for choice in choices):
        if match.sources and not match.first.is_loose and match.first.depth == 2 and len(match.layouts) == 1:
            is_table = match.sources[0].is_table or match.first.is_table
            if not is_table and not (match.is_fused and not match.sources[0].kind):
                forced.setdefault(match.class_key, {})[match.arrangement.transposes] = match.arrangement
    return {class_key: next(iter(found.values())) for class_key, found in forced.items() if len(found) == 1}


def _sizes_of_lost_norms(choices: Sequence[Choice], sources: Sequence[Layer]) -> set[int]:
    """Of the source's BatchNorms, if the target takes the statistics of none."""
    means = {layer.parts["mean"]: layer.size for layer in sources if "mean" in layer.parts}
    is_kept = bool(means) and any(not choice.match.parts.isdisjoint(means) for choice in choices)
    return set() if is_kept else set(means.values())


def _keeps_name(match: Match) -> bool:
    """Whether its layers have the same words, and exactly the same name in their parents, which is no mere index."""
    layers = (*match.sources, *match.targets)
    names = {re.split(r"[./]", layer.name)[-1] for layer in layers}
    is_same = len(layers) == 2 and len(names) == 1 and layers[0].words == layers[1].words
    return is_same and not names.pop().isdigit()


def _shared_words(sources: Sequence[Layer], targets: Sequence[Layer]) -> Counter[str]:
    return Counter(words_of(sources) & words_of(targets))
