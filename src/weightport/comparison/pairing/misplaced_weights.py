"""Which weights a module of the port holds that the reference does not use at that point, and which it lacks."""

from __future__ import annotations

from dataclasses import dataclass

from weightport.comparison.arrays.numerics import is_float
from weightport.comparison.pairing.calls import Pairing
from weightport.comparison.pairing.runs import Run
from weightport.tracing import Call, Weight


@dataclass(frozen=True)
class Misplaced:
    strays: list[Weight]
    """The port's weights that should hold something else."""
    missing: list[Weight]
    """The reference's weights that should be here."""

    def __bool__(self) -> bool:
        return bool(self.strays and self.missing)


def find_misplaced(pairing: Pairing, module: Call | None, fallback: Call | None, *, inner: bool) -> Misplaced:
    """`fallback` is the reference's call to go by if the module has no counterpart."""
    port, theirs, ours = pairing.port, pairing.reference_weights, pairing.port_weights
    # A module that is no layer may have been handed a weight of one around it, such as a table of position biases.
    lenders = [] if module in port.layers else list(port.lineage(module))[1:]
    lent = [weight for call in lenders for weight in port.weights(call) if not ours.twins(weight, theirs)]
    own = own_weights(pairing, module, inner=inner)
    if module is None or not (own or lent):
        return Misplaced([], [])
    places = pairing.counterparts[module] or ([fallback] if fallback else [])
    due, held = _weights_under(pairing.reference, places), _weights_under(port, [module])
    held |= dict.fromkeys(weight for call in lenders for weight in port.weights(call))
    strays = [weight for weight in own if not ours.is_within(weight, theirs, due)]
    return Misplaced(strays + lent, [weight for weight in due if not theirs.is_within(weight, ours, held)])


def own_weights(pairing: Pairing, module: Call | None, *, inner: bool) -> list[Weight]:
    """With `inner`, also the weights of the layers inside the module that have no counterpart to be checked against."""
    port = pairing.port
    own = port.weights(module) + [weight for call in port.trace.children(module) for weight in _doubtful(pairing, call)]
    if inner and module:
        unpaired = (call for call in port.subtree(module) if not pairing.counterparts[call])
        own += [weight for call in unpaired for weight in port.weights(call)]
    return list(dict.fromkeys(own))


def _doubtful(pairing: Pairing, child: Call) -> list[Weight]:
    """The weights of a table that a child looks up, since its indices often say nothing of which table is meant."""
    is_lookup = child in pairing.port.layers and not any(is_float(use.array) for use in pairing.port.inputs(child))
    return pairing.port.weights(child) if is_lookup else []


def _weights_under(run: Run, calls: list[Call]) -> dict[Weight, None]:
    return dict.fromkeys(weight for call in calls for inner in run.subtree(call) for weight in run.weights(inner))
