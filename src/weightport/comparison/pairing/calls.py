"""Pairs the calls and arrays of two runs. Names play no part: only weights, activations and the order of calls do."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from weightport.comparison.arrays.hashes import ValueHash
from weightport.comparison.arrays.numerics import RELATED, SINGLE, is_float, is_mask
from weightport.comparison.pairing.links import Link, SimilarArrays, closest
from weightport.comparison.pairing.runs import Run, Use
from weightport.comparison.pairing.torch_weights import join_pieces
from weightport.comparison.pairing.weights import index_weights
from weightport.tracing import Call

# A weight or an array that more calls than this share says little about which of them is meant.
_CROWD = 8
# One link displaces another from an array when its error is this many times smaller.
_CLEARLY = 3
# A port runs in half precision if this share of its activations does. With fewer, it has lost precision in places.
_MOST = 0.55


class Pairing:
    """Which calls of the reference stand for each call of the port, and which arrays for each of its arrays."""

    def __init__(self, reference: Run, port: Run) -> None:
        theirs, ours = index_weights(reference, port)
        reference, port = join_pieces(theirs, ours), join_pieces(ours, theirs)
        if reference is not theirs.run or port is not ours.run:
            theirs, ours = index_weights(reference, port)
        self.reference, self.port = reference, port
        self.reference_weights, self.port_weights = theirs, ours
        self.reference_spacing = reference.spacing()
        self.spacing = max(self.reference_spacing, port.spacing(_MOST))
        self._has_weights = bool(reference.stored and port.stored)
        self._by_weights = self._pair_by_weights()
        self._likenesses: dict[int, list[Link]] = {}
        self._claims: dict[ValueHash, list[Link]] = defaultdict(list)
        self._link_by_likeness()
        self.counterparts: dict[Call, list[Call]] = {layer: self._pair_layer(layer) for layer in port.layers}
        if not self._has_weights:
            self._pair_by_order()
        self._pair_containers()
        self._expected: dict[Use, list[Link]] = {}
        self._links = {id(value.array): self._choose_links(value) for value in port.values}

    def links(self, use: Use) -> list[Link]:
        """What the array should equal: one array of the reference, or several if it is fused, or none."""
        return self._links[id(use.array)]

    def expected(self, use: Use) -> list[Link]:
        """What the array should equal in this place, going by the counterparts of the call that it enters or leaves."""
        if use not in self._expected:
            self._expected[use] = self._find_expected(use)
        return self._expected[use]

    def _find_expected(self, use: Use) -> list[Link]:
        counterparts = self.counterparts.get(use.call, []) if use.call else []
        found = (closest(use, self._candidates(use, counterpart)) for counterpart in counterparts)
        links = [link for link in found if link]
        is_fused = sum(link.reference.array.size for link in links) <= use.array.size
        return (
            links if is_fused else [min(links, key=lambda link: link.estimate if link.is_whole else 2 * link.estimate)]
        )

    def claims(self, use: Use) -> list[Link]:
        """The links from the port's arrays that are most like an array of the reference, or like its parts."""
        return [link for link in self._claims.get(self.reference.family(use), ()) if not self.is_displaced(link)]

    def is_displaced(self, link: Link) -> bool:
        """Whether another array of the port is far more like the reference's, so that this one is something else."""
        rivals = self._claims.get(self.reference.family(link.reference), ())
        same_part = (rival for rival in rivals if rival.reference_part in (None, link.reference_part))
        return any(_CLEARLY * rival.error + 16 * SINGLE < link.error for rival in same_part)

    def must_match(self, use: Use) -> bool:
        """Whether the array comes from a layer whose counterpart does the same job, and so has to match."""
        return use.is_output and use.call in self.port.layers and bool(self.counterparts[use.call])

    def _candidates(self, use: Use, counterpart: Call) -> list[Use]:
        """The counterpart's arrays on the same side. If none is like `use`, the first is taken: one of its size that
        the port has nowhere else."""
        arrays = self.reference.beside(use, counterpart)
        return sorted(arrays, key=lambda other: (other.array.size != use.array.size, bool(self.claims(other))))

    def _pair_by_weights(self) -> dict[Call, list[Call]]:
        theirs, ours = self.reference_weights, self.port_weights
        pairs: dict[Call, list[Call]] = defaultdict(list)
        for weight, owners in ours.owners.items():
            twins = [] if weight in ours.constants else ours.twins(weight, theirs)
            for twin in twins if len(twins) <= _CROWD else ():
                others = theirs.owners[twin]
                for turn, owner in enumerate(owners):
                    # A module that is called many times goes with the call of the same turn.
                    pairs[owner] += others if len(others) <= _CROWD else [others[turn % len(others)]]
        return {call: list(dict.fromkeys(others)) for call, others in pairs.items()}

    def _link_by_likeness(self) -> None:
        similar, latest = SimilarArrays(self.reference.values), -1
        for value in self.port.values:
            hints = list(self._hints(value))
            whole = (hint for hint in hints if hint.array.size == value.array.size)
            best = closest(value, chain(whole, similar.like(value, after=latest)), good_enough=64 * SINGLE)
            links = [best] if best and best.estimate < 1 and best.error < RELATED else []
            if not links or links[0].error > 64 * SINGLE:
                parts = _parts(value, [hint for hint in hints if hint.array.size != value.array.size])
                links = parts if parts and (not links or _CLEARLY * parts[0].error < links[0].error) else links
            self._likenesses[id(value.array)] = links
            for link in links:
                self._claims[self.reference.family(link.reference)].append(link)
                latest = link.reference.time

    def _hints(self, value: Use) -> Iterator[Use]:
        """Arrays in the same place of calls that have the same weights or were given the same input."""
        for use in self.port.uses(value)[:_CROWD]:
            if use.call is None:
                yield from self.reference.outputs(None)
                continue
            if use.call.parent is None:
                for outermost in self.reference.trace.children(None)[:_CROWD]:
                    yield from self.reference.beside(use, outermost)
            peers = self._peers(use.call) if use.is_output else []
            for call in chain(self._by_weights.get(use.call, ()), peers):
                yield from self.reference.beside(use, call)

    def _peers(self, call: Call) -> list[Call]:
        """The reference's calls that were given the same input, leaving out inputs that nearly every call gets."""
        peers = []
        for use in self.port.inputs(call):
            for link in self._likenesses.get(id(use.array), ()):
                takers = [other.call for other in self.reference.relatives(link.reference) if not other.is_output]
                peers += takers if len(takers) <= 3 * _CROWD else []
        return [peer for peer in dict.fromkeys(peers) if peer]

    def _pair_layer(self, layer: Call) -> list[Call]:
        outputs = self.port.outputs(layer)
        if not outputs:
            return []
        peers = [peer for peer in self._peers(layer) if self._does_same_job(layer, peer)]
        peers = [peer for peer in peers if not set(self.reference.trace.children(peer)) & set(peers)]
        holders = [call for call in self._by_weights.get(layer, ()) if self._does_same_job(layer, call)]
        if any(self._is_finished_by_caller(layer, holder) for holder in holders):
            return []
        alike = [link for link in self._likenesses[id(outputs[0].array)] if not self.is_displaced(link)]
        makers = {use.call for link in alike for use in self.reference.relatives(link.reference) if use.is_output}
        proven = [peer for peer in peers if peer in makers or peer in holders]
        # With the wrong weights a layer is known only by its input, and by an output that nothing else accounts for.
        free = [peer for peer in peers if peer not in proven and self._is_unaccounted_for(peer)]
        room = outputs[0].array.size
        # An output of another size may come from a wrong stride, but not from weights that the reference has elsewhere.
        resized = [] if self._by_weights.get(layer) else free[:1]
        return self._fill(room, proven + free) or proven or holders or resized

    def _fill(self, room: int, calls: list[Call]) -> list[Call]:
        """The first of the calls whose output has the given size, or several whose outputs add up to it."""
        sizes = {call: self.reference.outputs(call)[0].array.size for call in calls}
        chosen = []
        for call, size in sizes.items():
            if size <= room:
                chosen.append(call)
                room -= size
        return chosen if room == 0 else []

    def _is_unaccounted_for(self, call: Call) -> bool:
        output = self.reference.outputs(call)[0]
        return sum(link.port.array.size for link in self.claims(output)) < output.array.size

    def _does_same_job(self, layer: Call, other: Call) -> bool:
        """False where one holds several matrices and the other is just one step of that work."""
        ours, is_layer = _matrices(self.port, layer), other in self.reference.layers
        if not self.reference.outputs(other) or not (is_layer or len(ours) > 1):
            return False
        if not self._has_weights:
            return _has_parts(self.port, layer) == _has_parts(self.reference, other)
        theirs = _matrices(self.reference, other)
        return (is_layer and max(len(ours), len(theirs)) <= 1) or sum(ours) == sum(theirs)

    def _is_finished_by_caller(self, layer: Call, other: Call) -> bool:
        """Whether the port keeps some of the other layer's weights, such as its bias, in the module around `layer`."""
        theirs, ours = self.reference_weights, self.port_weights
        outside = list(set(self.port.weights(self.port.parent(layer))) - set(self.port.weights(layer)) - ours.constants)
        return any(theirs.is_within(weight, ours, outside) for weight in self.reference.weights(other))

    def _pair_by_order(self) -> None:
        """Without weights, a layer with a wrong input is known only by coming next."""
        order = list(self.reference.layers)
        places = {layer: place for place, layer in enumerate(order)}
        taken = {call for counterparts in self.counterparts.values() for call in counterparts}
        following = 0
        for layer, counterparts in self.counterparts.items():
            if not counterparts and (outputs := self.port.outputs(layer)):
                upcoming = [call for call in order[following : following + 1] if call not in taken]
                alike = [call for call in upcoming if call.kind == layer.kind and self._does_same_job(layer, call)]
                counterparts += self._fill(outputs[0].array.size, alike)
            following = max((places[call] + 1 for call in counterparts if call in places), default=following)

    def _pair_containers(self) -> None:
        """Pair the other calls: by the layers inside them, or else by input."""
        inside: dict[Call, set[Call]] = defaultdict(set)
        for layer, counterparts in self.counterparts.items():
            for around in self.port.lineage(self.port.parent(layer)):
                inside[around].update(counterparts)
        paired = {call for counterparts in self.counterparts.values() for call in counterparts}
        sizes = Counter(around for call in paired for around in self.reference.lineage(call))
        for call in self.port.trace.calls:
            if inside.get(call):
                shared = Counter(around for layer in inside[call] for around in self.reference.lineage(layer))
                same = [other for other, count in shared.items() if count == sizes[other] == len(inside[call])]
                self.counterparts[call] = sorted(same, key=lambda other: other.index)
            elif call not in self.port.layers:
                self.counterparts[call] = self._pair_by_input(call)

    def _pair_by_input(self, call: Call) -> list[Call]:
        sizes = [use.array.size for use in self.port.outputs(call)[:1]]
        has_children = bool(self.port.trace.children(call))
        return [
            peer
            for peer in self._peers(call)
            if [use.array.size for use in self.reference.outputs(peer)[:1]] == sizes
            and has_children == _has_parts(self.reference, peer)
            and (has_children or peer not in self.reference.layers)
        ]

    def _choose_links(self, value: Use) -> list[Link]:
        alike = [link for link in self._likenesses[id(value.array)] if not self.is_displaced(link)]
        if self.must_match(value):
            expected = self.expected(value)
            is_something_else = alike and _CLEARLY * alike[0].error < min((link.error for link in expected), default=1)
            return alike if is_something_else or not expected else expected
        if alike:
            return alike
        uses = sorted(self.port.uses(value)[:_CROWD], key=lambda use: use.call not in self.port.layers)
        for use in uses if is_float(value.array) and not is_mask(value.array) else ():
            for link in self.expected(use):
                if link.is_whole and not self.is_displaced(link):
                    return [Link(value, link.reference, link.alignment)]
        return []


def _parts(value: Use, candidates: list[Use]) -> list[Link]:
    """Links to the smaller arrays that `value` is fused from, or to the larger one that it is a part of."""
    distinct = {id(candidate.array): candidate for candidate in candidates}.values()
    found = (closest(value, [candidate]) for candidate in distinct)
    alike = [link for link in found if link and link.estimate < RELATED and link.error < RELATED]
    alike.sort(key=lambda link: link.error)
    if not alike or not alike[0].covers_reference:
        return alike[:1]
    by_window = {link.layout.window: link for link in reversed(alike) if link.layout and link.covers_reference}
    return [link for link in alike if link in by_window.values()]


def _has_parts(run: Run, call: Call) -> bool:
    """Whether the call does several layers' work, in children or in its own code."""
    return bool(run.trace.children(call)) or call.kind == "attention" or len(_matrices(run, call)) > 1


def _matrices(run: Run, call: Call) -> list[int]:
    """The sizes of a call's main weights, without biases and gains."""
    shapes = [run.shape(weight) for inner in run.subtree(call) for weight in run.weights(inner)]
    sizes = [math.prod(shape) for shape in shapes if math.prod(shape) > max(shape, default=1)]
    return [size for size in sizes if 4 * size >= max(sizes)]
