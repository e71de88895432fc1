"""Turns the raw visits of a recording into the calls of a trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weightport.tracing.ownership import correct_repeats, owned_weights
from weightport.tracing.recording import Recording, Visit
from weightport.tracing.stacks import Stacks
from weightport.tracing.traces import Call


def calls_of(recording: Recording, weights: Mapping[str, Any]) -> tuple[Call, ...]:
    includes, stacks = recording.includes, Stacks(weights)
    visits = _meaningful(recording.visits)
    correct_repeats(visits, weights, stacks)
    visits = _pruned(visits, lambda visit: visit.kept and (visit.parent is None or includes(visit.site.path)))
    owned = owned_weights([v for v in visits if recording.follows_weights and includes(v.site.path)], stacks)
    indices = {visit: index for index, visit in enumerate(visits)}
    return tuple(
        Call(
            index=index,
            path=visit.site.path,
            parent=None if visit.parent is None else indices[visit.parent],
            type=visit.site.type,
            kind=visit.site.kind,
            method=visit.site.method,
            attributes=visit.site.attributes,
            inputs=visit.inputs,
            outputs=visit.outputs,
            weights=owned.get(visit, {}),
        )
        for visit, index in indices.items()
    )


def _meaningful(visits: Sequence[Visit]) -> list[Visit]:
    """Drop the visits that say nothing, and hand their children to their parents."""
    children: dict[Visit | None, list[Visit]] = {}
    for visit in visits:
        children.setdefault(visit.parent, []).append(visit)

    def is_meaningful(visit: Visit) -> bool:
        inner = {(child.site.path, child.site.method) for child in children.get(visit, ())}
        # A transform such as Linen's `scan` wraps a module in another of the same name.
        is_wrapper = visit.parent is not None and inner == {(visit.site.path, visit.site.method)}
        # A setter, or the maker of a cell's first state, would take the weights from the call that uses them.
        is_idle = visit.site.method != "__call__" and not inner and _gives_nothing(visit)
        return visit.finished and not is_wrapper and not is_idle

    return _pruned(visits, is_meaningful)


def _gives_nothing(visit: Visit) -> bool:
    return not visit.outputs or not (visit.inputs or any(array.any() for array in visit.outputs.values()))


def _pruned(visits: Sequence[Visit], keep: Callable[[Visit], bool]) -> list[Visit]:
    kept = dict.fromkeys(filter(keep, visits))
    for visit in visits:  # A parent comes first, so one step reaches an ancestor that stays.
        if visit.parent is not None and visit.parent not in kept:
            visit.parent = visit.parent.parent
    return list(kept)
