"""Which arrays of the port have been found right or wrong so far, and what follows from that for the others."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from weightport.comparison.arrays.numerics import is_float, is_mask, relative_error
from weightport.comparison.pairing.calls import Pairing
from weightport.comparison.pairing.links import Link
from weightport.comparison.pairing.noise import Noise, Precision
from weightport.comparison.pairing.runs import Use
from weightport.tracing import Call

_MOST_TAKERS = 16
# An array that lacks one term of a sum is still more like the sum than chance would make it.
_AKIN = 0.9


class Checks:
    """A link *holds* if its error is within its tolerance."""

    def __init__(self, pairing: Pairing) -> None:
        self.pairing, self.port = pairing, pairing.port
        self.noise = Noise(Precision.of(pairing.spacing))
        self.tolerances: dict[Link, float] = {}
        """What each link was held to, up to the first divergence."""
        self.unexplained: set[Link] = set()
        """Links past their tolerance: wrong arrays, or arrays that the reference does not have."""

    def tolerance(self, link: Link) -> float:
        return self.tolerances.get(link) or self.noise.tolerance(link, from_layer=self.pairing.must_match(link.port))

    def holds(self, link: Link) -> bool:
        return link.error <= self.tolerance(link)

    def dependents(self, value: Use) -> Iterator[list[Link]]:
        """The links of the results of each call that works on the array, and then of each call around it."""
        return self._results(value, [*self._downstream(value), *self.port.lineage(self.port.author(value)), None])

    def is_another_quantity(self, link: Link) -> bool:
        """Whether the array differs from its twin only because it was never meant to equal it."""
        return self._is_only_a_stage(link) or self._is_choice_in_other_order(link)

    def _is_choice_in_other_order(self, link: Link) -> bool:
        """A router gives its top experts with their weights, in any order."""
        fellows = self.port.beside(link.port, link.port.call) if link.port.call else []
        shape = link.port.array.shape
        has_indices = any(use.array.dtype.kind in "iu" and use.array.shape == shape for use in fellows)
        if not (len(fellows) > 1 and has_indices and link.is_whole and shape and (overlaid := link.overlaid())):
            return False
        ours, theirs = (np.sort(values.reshape(-1, shape[-1])) for values in overlaid)
        return relative_error(ours, theirs) <= self.tolerance(link)

    def _is_only_a_stage(self, link: Link) -> bool:
        """Whether the port goes on to compute the reference's array rightly, as when it scales an embedding later."""
        wanted = [link.reference]
        if link.reference.call and self.pairing.must_match(link.port):
            wanted += self.pairing.reference.outputs(link.reference.call)[:1]
        claims = (claim for use in wanted for claim in self.pairing.claims(use) if claim.covers_reference)
        later = (claim for claim in claims if claim.port.time > link.port.time and 3 * claim.error < link.error)
        right = (claim for claim in later if self.holds(claim) or 100 * claim.error < min(link.error, 1))
        return any(not self.pairing.must_match(claim.port) for claim in right)

    def suspects(self, use: Use) -> Iterator[Link]:
        """The wrong arrays that the author of `use` had in hand, earliest first."""
        if author := self.port.author(use):
            yield from self._misplaced_inputs(author) if self.port.trace.children(author) else self._wrong_input(use)
        for source in sorted(self.port.sources(use), key=lambda source: self.port.origin(source).time):
            made = source if source.is_output else self.port.origin(source)
            if made.is_output and made.call in self.port.layers and not self.pairing.must_match(made):
                continue  # The reference has no layer that does this one's job.
            for link in self.pairing.links(source):
                if link in self.unexplained and not is_mask(source.array) and not self._is_harmless(link, source):
                    yield Link(source, link.reference, link.alignment)

    def _wrong_input(self, result: Use) -> Iterator[Link]:
        """The main input of a module with no children, if it is not what the reference has there."""
        # A norm of reordered channels gives reordered channels, which is no reason to doubt them.
        keeps_order = any(link.is_scrambled for link in self.pairing.links(result))
        for entering in self.port.inputs(result.call)[:1] if result.call else ():
            for link in self._expected_input(result, entering)[:1]:
                if link.is_whole and (not self.holds(link) or (link.is_scrambled and not keeps_order)):
                    yield link

    def _expected_input(self, result: Use, entering: Use) -> list[Link]:
        """Going by the module's counterpart, or else by the module that made the twin of its result."""
        if self.pairing.must_match(result):
            return self.pairing.expected(entering)
        run = self.pairing.reference
        origins = [run.origin(link.reference) for link in self.pairing.links(result)]
        makers = [use.call for use in origins if use.is_output and use.call and use.call not in run.layers]
        wanted = [use for call in makers if not run.trace.children(call) for use in run.inputs(call)[:1]]
        return [Link.between(entering, use) for use in wanted if self._is_lacking(use)]

    def _misplaced_inputs(self, container: Call) -> Iterator[Link]:
        """Inputs that are like, but are not, an input of the counterpart that the port has nowhere."""
        for entering in self.port.inputs(container):
            for link in self.pairing.expected(entering)[:1] if is_float(entering.array) else ():
                is_akin = link.is_whole and not self.holds(link) and link.error < _AKIN
                if is_akin and self._is_lacking(link.reference):
                    yield link

    def _is_lacking(self, wanted: Use) -> bool:
        return not any(map(self.holds, self.pairing.claims(wanted))) and not is_mask(wanted.array)

    def _is_harmless(self, link: Link, value: Use) -> bool:
        results = self._results(value, self._downstream(value))
        return self.is_another_quantity(link) or any(all(map(self.holds, links)) for links in results)

    def _downstream(self, value: Use) -> list[Call | None]:
        """The calls that take the array, and on through those that are mere functions or whose result has no twin."""
        calls = self._takers(value)
        for call in calls:
            for result in self.port.outputs(call)[:1] if len(calls) < _MOST_TAKERS else ():
                if not self.pairing.links(result) or self.port.is_function(call):
                    calls += [taker for taker in self._takers(result) if taker not in calls]
        return calls

    def _takers(self, value: Use) -> list[Call | None]:
        """The outermost calls that take the array. One inside them may use it rightly while they do not."""
        takers = [use.call for use in self.port.uses(value)[:_MOST_TAKERS] if use.call and not use.is_output]
        return [call for call in takers if self.port.parent(call) not in takers]

    def _results(self, value: Use, calls: list[Call | None]) -> Iterator[list[Link]]:
        for call in dict.fromkeys(calls):
            results = [use for use in self.port.outputs(call) if self.port.origin(use).time >= value.time]
            is_new = any(self.port.family(use) != self.port.family(value) for use in results)
            if is_new and (links := [link for use in results for link in self.pairing.links(use)]):
                yield links
