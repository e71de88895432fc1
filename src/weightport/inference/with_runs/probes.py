"""The points in the target's run at which a guess can be checked, and how far off a trial run is at each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from weightport.inference.layers.layer import Layer
from weightport.tracing.traces import Call, Trace


@dataclass(frozen=True, eq=False)
class Probe:
    """The input or output of a layer, the output of a module with loose weights, or the result of the run."""

    side: Literal["input", "output", "result"]
    layers: tuple[Layer, ...] = ()
    call: Call | None = None
    turn: int = 0
    """How many calls of the same path and method come before that one."""
    needs: int | None = None
    """How many calls a run must make to get here."""

    @property
    def series(self) -> tuple[str, ...]:
        return (self.side, *(layer.series for layer in self.layers[:1]))


def probes_of(trace: Trace, layers: Sequence[Layer]) -> list[Probe]:
    """In the order in which the run passes them."""
    users: dict[Call, list[Layer]] = {}
    for layer in layers:
        if layer.call and not layer.cell:  # One step of a cell has no twin in a layer that runs them all.
            users.setdefault(layer.call, []).append(layer)
    ends = {call.index: call.index for call in trace.calls}
    for call in reversed(trace.calls):
        if call.parent is not None:
            ends[call.parent] = max(ends[call.parent], ends[call.index])
    timed = []
    for (_, _, turn), call in calls_by_turn(trace).items():
        own = tuple(layer for layer in users.get(call, ()) if not layer.is_loose)
        if own and call.inputs:
            timed.append(((call.index, 0, 0), Probe("input", own, call, turn, call.index + 1)))
        if own or (call in users and call.parent is not None):
            end = ends[call.index]
            timed.append(((end, 1, -call.index), Probe("output", own or tuple(users[call]), call, turn, end + 1)))
    return [probe for _, probe in sorted(timed, key=lambda pair: pair[0])] + [Probe("result")]


def calls_by_turn(trace: Trace) -> dict[tuple[str, str, int], Call]:
    counts: Counter[tuple[str, str]] = Counter()
    turns = {}
    for call in trace.calls:
        turns[call.path, call.method, counts[call.path, call.method]] = call
        counts[call.path, call.method] += 1
    return turns
