"""Pairs a supply with a model's slots, and refuses what does not pair."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import Any

import numpy as np

from weightport.core import trees
from weightport.core.dtypes import DTYPES
from weightport.core.errors import LoadError
from weightport.frameworks import Slot, Template
from weightport.frameworks.conventions.layers import RANDOM_STATE
from weightport.tensors import reading
from weightport.tensors.casts import Overflow, cast, cast_weights
from weightport.tensors.derived import Elementwise, zeros
from weightport.tensors.report import Report
from weightport.tensors.tensor import Tensor
from weightport.transfer.loading.complaints import complaint
from weightport.transfer.loading.supply import Supply

Patterns = str | Iterable[str]


def matcher(patterns: Patterns) -> Callable[[str], object]:
    listed = [patterns] if isinstance(patterns, str) else patterns
    return re.compile("|".join(map(translate, listed)) or "(?!)").match


@dataclass(frozen=True)
class Match:
    """Tensors in their final dtypes by slot, ready to be written."""

    tensors: Mapping[str, Tensor]
    values: Mapping[str, Any]
    """The numbers and text that both the source and the tree have."""
    report: Report


def match(
    supply: Supply, template: Template, allow_missing: Patterns, allow_unused: Patterns, dtype: Any, overflow: Overflow
) -> Match:
    slots, given = template.slots, supply.tensors
    ties = template.ties()
    filled = [tie for tie in ties if any(slot.name in given for slot in tie)]
    absent = [slot for tie in ties if not any(slot.name in given for slot in tie) for slot in tie]
    numbers = _numbers(given, template)
    spare = [name for name in given if name not in slots and name not in numbers]
    seeds = {name for name in spare if supply.layers.get(name) == RANDOM_STATE}
    spare = [name for name in spare if name not in seeds]
    missing = [slot.name for slot in absent if not slot.is_random_state] + template.unstored()

    may_miss, may_leave = matcher(allow_missing), matcher(allow_unused)
    refused_missing = [name for name in missing if not (may_miss(name) or supply.leaves(name))]
    refused_spare = [name for name in spare if not any(map(may_leave, (name, *supply.sources([name]))))]
    refused_spare += [name for name in supply.unused if not may_leave(name)]
    misshapen = [name for name, tensor in given.items() if name in slots and tensor.shape != slots[name].shape]
    if not filled and (slots or given or not template.values):
        raise LoadError(complaint(supply, template, missing, spare, [], matched_nothing=True))
    if refused_missing or refused_spare or misshapen:
        raise LoadError(complaint(supply, template, refused_missing, refused_spare, misshapen))

    tensors = _cast({name: tensor for name, tensor in given.items() if name in slots}, slots, dtype, overflow)
    report = Report(
        missing=missing,
        unused=[*supply.unused, *supply.sources(spare)],
        dropped=[*supply.dropped, *supply.sources(seeds)],
    )
    size = 0
    for tie in filled:
        name = _agreed_member(tie, given, tensors, supply.origin)
        names = [slot.name for slot in tie]
        (report.loaded if supply.ancestry.get(name, True) else report.initialized).extend(names)
        report.cast.extend(names if tensors[name].type != given[name].type else ())
        size += tensors[name].nbytes
    for slot in absent:
        if slot.is_random_state and slot.is_abstract:
            tensors[slot.name] = zeros(slot.shape, slot.type)
            report.initialized.append(slot.name)
    return Match(tensors, _extras(supply, template) | numbers, Report(**vars(report) | {"nbytes": size}))


def _numbers(given: Mapping[str, Tensor], template: Template) -> dict[str, Any]:
    places = template.values | template.settings
    names = [name for name, value in places.items() if isinstance(value, int | float | complex) and name in given]
    return {name: type(places[name])(given[name].numpy().item()) for name in names if not given[name].shape}


def _extras(supply: Supply, template: Template) -> dict[str, Any]:
    names = [name for name, value in template.values.items() if isinstance(value, int | float | str)]
    stored = trees.flatten(supply.checkpoint.extras) if names else {}
    return {name: stored[name][1] for name in names if name in stored}


def _cast(given: Mapping[str, Tensor], slots: Mapping[str, Slot], dtype: Any, overflow: Overflow) -> dict[str, Tensor]:
    if dtype is None:
        types = {name: slots[name].type for name in given}
    else:
        chosen = given if isinstance(dtype, str) and dtype == "source" else {**given, **cast_weights(given, dtype)}
        types = {name: tensor.type for name, tensor in chosen.items()}
    return {name: cast(given[name], slots[name].held_type(type), name, overflow) for name, type in types.items()}


def _agreed_member(tie: Sequence[Slot], given: Mapping[str, Tensor], final: Mapping[str, Tensor], origin: str) -> str:
    first, *others = (slot.name for slot in tie if slot.name in given)
    for other in others:
        if given[other] is not given[first] and not _are_equal(
            final[first], cast(final[other], final[first].type, other)
        ):
            raise LoadError(
                f"{first!r} and {other!r} are one tied parameter in the model, but they differ in {origin}. "
                "Untie them in the model, or drop one with a recipe."
            )
    return first


def _are_equal(first: Tensor, second: Tensor) -> bool:
    def differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return (a != b) & ((a == a) | (b == b))  # NaN equals NaN here.

    found: list[bool] = []
    reading.scan([Elementwise(differ, [first, second], DTYPES["bool"])], lambda *block: found.append(block[-1].any()))
    return not any(found)
