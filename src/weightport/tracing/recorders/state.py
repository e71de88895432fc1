"""Undoes what a run does to the attributes of mutable modules."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def preserved(containers: Iterable[Any]) -> Iterator[None]:
    """Put back afterwards whatever these dicts hold now, and the plain lists, sets and dicts within them."""
    saved: dict[int, tuple[Any, Any]] = {}
    pending = list(containers)
    while pending:
        container = pending.pop()
        if id(container) not in saved:
            contents = dict(container) if isinstance(container, dict) else list(container)
            saved[id(container)] = container, contents
            members = contents.values() if isinstance(contents, dict) else contents
            pending.extend(member for member in members if type(member) in (dict, OrderedDict, list, set))
    try:
        yield
    finally:
        for container, contents in saved.values():
            if container or contents:  # Most are a module's empty tables of hooks.
                _refill(container, contents)


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, list):
        container[:] = contents
    elif isinstance(container, set):
        container.intersection_update(contents)
        container.update(contents)
    else:
        # Never empty in between, since another thread may be using the model.
        for key in container.keys() - contents.keys():
            del container[key]
        for key, member in contents.items():
            container[key] = member
