"""Finds the arrays in a call's arguments and results, which unlike stored trees may hold anything."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from weightport.core.trees import TreePath, name_of
from weightport.frameworks.base import Arrays, Container
from weightport.frameworks.registry import adapter_for

Predicate = Callable[[Any], bool]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def named_arguments(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a method by name, in the order of its signature. Those with no name are numbered."""
    positional, declared = _parameters(function)
    named = {positional[i] if i < len(positional) else str(i): value for i, value in enumerate(args)}
    return named | {name: kwargs[name] for name in declared if name in kwargs} | dict(kwargs)


@lru_cache(maxsize=512)
def _parameters(function: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """The names of the positional parameters after `self`, and of all of them."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except (TypeError, ValueError):
        return [], []
    return [p.name for p in parameters if p.kind in _POSITIONAL], [p.name for p in parameters]


def is_array(value: Any) -> bool:
    """Whether it is an array of any framework that has numbers in it."""
    adapter = adapter_for(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "OUSTMm":
        return False
    return isinstance(adapter, Arrays) and not adapter.is_abstract(value)


def is_module(value: Any) -> bool:
    adapter = adapter_for(value)
    return isinstance(adapter, Container) and adapter.is_module


def arrays_in(value: Any, is_array: Predicate, is_opaque: Predicate) -> dict[str, Any]:
    """The arrays inside tuples, lists, mappings, dataclasses and pytrees, by dotted name."""

    def walk(node: Any, path: TreePath, around: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
        if is_array(node):
            yield name_of(path), node
        elif isinstance(adapter := adapter_for(node), Container) and not is_opaque(node) and id(node) not in around:
            for key, member in adapter.members(node):
                yield from walk(member, (*path, key), (*around, id(node)))

    return dict(walk(value, (), ()))


def regrouped(groups: Iterable[Iterable[str]], arrays: Iterable[Any]) -> list[dict[str, Any]]:
    """Give a flat list of arrays the names of the groups that it was made from."""
    remaining = iter(arrays)
    return [{name: next(remaining) for name in group} for group in groups]


def with_arrays(value: Any, arrays: Mapping[str, Any]) -> Any:
    """`value` with other arrays in the places that `arrays_in` named. Only the containers around those are copied."""
    if "" in arrays:
        return arrays[""]
    adapter = adapter_for(value)
    if not arrays or not isinstance(adapter, Container):
        return value
    changes = {}
    for key, member in adapter.members(value):
        start = f"{key}."
        if beneath := {name[len(start) :]: array for name, array in arrays.items() if f"{name}.".startswith(start)}:
            changes[key] = with_arrays(member, beneath)
    return adapter.with_members(value, changes)
