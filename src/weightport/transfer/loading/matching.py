"""Pairs a supply with a model's slots, and refuses what does not pair."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import Any

import numpy as np

from weightport.core import trees
from weightport.core.errors import LoadError
from weightport.core.names import printable
from weightport.frameworks import Slot, Template
from weightport.frameworks.conventions.layers import RANDOM_STATE
from weightport.tensors import scanning
from weightport.tensors.casts import Overflow, cast, cast_weights
from weightport.tensors.derived import zeros
from weightport.tensors.report import Report
from weightport.tensors.tensor import Tensor
from weightport.transfer.loading.mismatches import explain
from weightport.transfer.loading.supply import Supply

Ties = Mapping[str, Sequence[Slot]]
"""Each tie under the name of the tensor that fills it."""


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    return re.compile("|".join(map(translate, patterns)) or "(?!)").match


@dataclass(frozen=True)
class Match:
    """Tensors in their final dtypes by slot, ready to be written."""

    tensors: Mapping[str, Tensor]
    values: Mapping[str, Any]
    """The numbers and text that both the source and the tree have."""
    report: Report


@dataclass(frozen=True)
class Policy:
    """What a load tolerates, and which dtypes it ends with."""

    allow_missing: Sequence[str] = ()
    allow_unused: Sequence[str] = ()
    dtype: Any = None
    overflow: Overflow = "error"


def match(supply: Supply, template: Template, policy: Policy) -> Match:
    slots, given = template.slots, supply.tensors
    filled, absent = _ties_by_presence(template, given)
    numbers = _numbers(given, template)
    spare = [name for name in given if name not in slots and name not in numbers]
    # Dropout streams are neither required nor in the way.
    streams = [name for name in spare if supply.layers.get(name) == RANDOM_STATE]
    spare = [name for name in spare if supply.layers.get(name) != RANDOM_STATE]
    unstored = template.unstored()
    missing = [slot.name for slot in absent if not slot.is_random_state]
    missing += [name for name, is_computed in unstored.items() if not is_computed]
    if not filled and (slots or given or not template.values):
        raise LoadError(explain(supply, template, missing, spare, [], None))
    _refuse_misfits(supply, template, missing, spare, policy)

    tensors = _cast({name: tensor for name, tensor in given.items() if name in slots}, slots, policy)
    _refuse_split_ties(filled, given, tensors, supply.origin)
    seeds = {slot.name: zeros(slot.shape, slot.type) for slot in absent if slot.is_random_state and slot.is_abstract}
    report = _report(supply, filled, tensors)
    report.missing.extend(missing)
    report.initialized.extend([*seeds, *(name for name, is_computed in unstored.items() if is_computed)])
    report.unused.extend(supply.sources(spare))
    report.dropped.extend(supply.sources(streams))
    return Match(tensors | seeds, _extras(supply, template) | numbers, report)


def _ties_by_presence(template: Template, given: Mapping[str, Tensor]) -> tuple[Ties, list[Slot]]:
    """The ties that the source fills, and the slots of the others."""
    filled: dict[str, Sequence[Slot]] = {}
    absent = []
    for tie in template.ties:
        for slot in tie:
            if slot.name in given:
                filled[slot.name] = tie
                break
        else:
            absent += tie
    return filled, absent


def _refuse_misfits(
    supply: Supply, template: Template, missing: Sequence[str], spare: Sequence[str], policy: Policy
) -> None:
    may_miss, may_leave = _matcher(policy.allow_missing), _matcher(policy.allow_unused)
    missing = [name for name in missing if not (may_miss(name) or (supply.plan and supply.plan.leaves(name)))]
    unused = [name for name in spare if not any(map(may_leave, (name, *supply.sources([name]))))]
    unused += [name for name in supply.unused if not may_leave(name)]
    slots = template.slots
    misshapen = [name for name, tensor in supply.tensors.items() if name in slots and tensor.shape != slots[name].shape]
    if missing or unused or misshapen:
        allowed = (policy.allow_missing, policy.allow_unused)
        raise LoadError(explain(supply, template, missing, unused, misshapen, allowed))


def _report(supply: Supply, filled: Ties, final: Mapping[str, Tensor]) -> Report:
    plan, size = supply.plan, sum(final[name].nbytes for name in filled)
    cast_by_recipe = set(plan.report.cast if plan else ())
    initialized = {name for name, sources in supply.ancestry.items() if not sources}
    retyped = {name for name, tensor in final.items() if tensor is not supply.tensors[name]} | cast_by_recipe
    return Report(
        loaded=[slot.name for name, tie in filled.items() if name not in initialized for slot in tie],
        initialized=[slot.name for name, tie in filled.items() if name in initialized for slot in tie],
        cast=[slot.name for name, tie in filled.items() if name in retyped for slot in tie],
        unused=[*supply.unused],
        dropped=[*supply.dropped],
        nbytes=size,
        lossy=[*plan.lossy] if plan else [],
    )


def _numbers(given: Mapping[str, Tensor], template: Template) -> dict[str, Any]:
    scalars = {name: old for name, old in template.numbers().items() if name in given and not given[name].shape}
    return {name: type(old)(given[name].numpy().item()) for name, old in scalars.items()}


def _extras(supply: Supply, template: Template) -> dict[str, Any]:
    names = [name for name, value in template.values.items() if isinstance(value, int | float | str)]
    stored = trees.flatten(supply.checkpoint.extras) if names else {}
    return {name: stored[name][1] for name in names if name in stored}


def _cast(given: Mapping[str, Tensor], slots: Mapping[str, Slot], policy: Policy) -> dict[str, Tensor]:
    typed: Mapping[str, Slot | Tensor] = slots
    if isinstance(policy.dtype, str) and policy.dtype == "source":
        typed = given
    elif policy.dtype is not None:
        typed = {**given, **cast_weights(given, policy.dtype)}
    types = {name: slots[name].held_type(typed[name].type) for name in given}
    changing = [name for name, tensor in given.items() if tensor.type is not types[name]]
    return {**given, **{name: cast(given[name], types[name], name, policy.overflow) for name in changing}}


def _refuse_split_ties(filled: Ties, given: Mapping[str, Tensor], final: Mapping[str, Tensor], origin: str) -> None:
    for first, other in ((first, slot.name) for first, tie in filled.items() for slot in tie[1:]):
        if given.get(other, given[first]) is given[first]:
            continue
        if not _are_equal(final[first], cast(final[other], final[first].type, other)):
            place = printable(re.sub(r"\.(\d+)\b", r"[\1]", f"model.{other}"))
            raise LoadError(
                f"{first!r} and {other!r} are one tied parameter in the model, but they differ in {origin}. "
                f"Untie them with `{place} = copy.deepcopy({place})`, or drop one with a recipe."
            )


def _are_equal(first: Tensor, second: Tensor) -> bool:
    verdicts: list[bool] = []

    def compare(index: int, ours: np.ndarray, theirs: np.ndarray) -> None:
        verdicts.append(np.array_equal(ours, theirs, equal_nan=True))

    scanning.scan([(first, second)], scanning.differ, compare)
    return all(verdicts)
