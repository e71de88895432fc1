"""Follows a wrong array back to the module whose own code first went wrong."""

from __future__ import annotations

from dataclasses import dataclass

from weightport.comparison.pairing.calls import Pairing
from weightport.comparison.pairing.links import Link
from weightport.comparison.pairing.runs import Use
from weightport.comparison.search.checks import Checks
from weightport.tracing import Call


@dataclass(frozen=True)
class Blame:
    module: Call | None
    trail: list[Link]
    """The wrong arrays that lead from the module to where the fault was noticed."""


def trace_back(checks: Checks, link: Link) -> Blame:
    pairing, suspects = checks.pairing, checks.suspects
    port, trail = pairing.port, [_first_wrong_place(pairing, link)]
    while True:
        latest = trail[0].port
        module = port.author(latest)
        suspect = next(suspects(latest), None)
        if suspect is None and _has_unknown_input(checks, latest) and module:
            # Nothing shows that the input was right, so the fault may as well be the caller's.
            entering = port.inputs(module)[0]
            module, suspect = port.parent(module), next(suspects(entering), None)
        if suspect is None:
            return Blame(module, trail)
        trail.insert(0, _first_wrong_place(pairing, suspect))


def _has_unknown_input(checks: Checks, use: Use) -> bool:
    pairing = checks.pairing
    if not use.is_output or not use.call or pairing.port.trace.children(use.call):
        return False
    inputs = pairing.port.inputs(use.call)
    return bool(inputs) and not any(checks.holds(link) for entering in inputs for link in pairing.links(entering))


def _first_wrong_place(pairing: Pairing, link: Link) -> Link:
    """An array is wrong from the start, unless it is a right one that was handed on in place of another."""
    uses = [use for use in pairing.port.uses(link.port) if use.time <= link.port.time]
    family = pairing.reference.family
    is_right_elsewhere = any(
        family(other.reference) != family(link.reference) and 3 * other.error < link.error
        for other in pairing.links(link.port)
    )
    if link.is_scrambled or is_right_elsewhere:
        uses = [use for use in uses if use is link.port or _should_be(pairing, use, link.reference)]
    return link if uses[0] is link.port else Link(uses[0], link.reference, link.alignment)


def _should_be(pairing: Pairing, use: Use, wanted: Use) -> bool:
    """Whether the reference has `wanted` where the port has `use`."""
    if use.call is None:
        return False
    places = {other.call for other in pairing.reference.relatives(wanted) if other.is_output == use.is_output}
    if counterparts := pairing.counterparts[use.call]:
        return any(counterpart in places for counterpart in counterparts)
    # A container that the reference lacks should still return what the reference's containers do at that point.
    layers = [call for call in pairing.port.subtree(use.call) if call in pairing.port.layers]
    last = pairing.counterparts[layers[-1]] if use.is_output and layers else []
    return any(around in places for layer in last for around in pairing.reference.lineage(layer))
