"""Pairs a supply with a model's slots, and refuses what does not pair."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import translate
from typing import Any

import numpy as np

from weightport.core import trees
from weightport.core.errors import LoadError
from weightport.frameworks import Slot, Template
from weightport.frameworks.conventions.layers import RANDOM_STATE
from weightport.tensors import reading
from weightport.tensors.casts import Overflow, cast, cast_weights
from weightport.tensors.derived import zeros
from weightport.tensors.regions import Region
from weightport.tensors.report import Report
from weightport.tensors.tensor import Tensor
from weightport.transfer.loading.complaints import complaint
from weightport.transfer.loading.supply import Supply


def matcher(patterns: Sequence[str]) -> Callable[[str], object]:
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
    filled = [tie for tie in template.ties() if any(slot.name in given for slot in tie)]
    covered = {slot.name for tie in filled for slot in tie}
    absent = [slot for name, slot in slots.items() if name not in covered]
    numbers = _numbers(given, template)
    spare = [name for name in given if name not in slots and name not in numbers]
    # Dropout streams are neither required nor in the way.
    streams = {name for name in spare if supply.layers.get(name) == RANDOM_STATE}
    spare = [name for name in spare if name not in streams]
    missing = [slot.name for slot in absent if not slot.is_random_state] + template.unstored()
    if not filled and (slots or given or not template.values):
        raise LoadError(complaint(supply, template, missing, spare, [], matched_nothing=True))
    _refuse_misfits(supply, template, missing, spare, policy)

    tensors = _cast({name: tensor for name, tensor in given.items() if name in slots}, slots, policy)
    members = {_agreed_member(tie, given, tensors, supply.origin): tie for tie in filled}
    seeds = {slot.name: zeros(slot.shape, slot.type) for slot in absent if slot.is_random_state and slot.is_abstract}
    report = _report(supply, members, tensors)
    report.missing.extend(missing)
    report.initialized.extend(seeds)
    report.unused.extend(supply.sources(spare))
    report.dropped.extend(supply.sources(name for name in given if name in streams))
    return Match(tensors | seeds, _extras(supply, template) | numbers, report)


def _refuse_misfits(
    supply: Supply, template: Template, missing: Sequence[str], spare: Sequence[str], policy: Policy
) -> None:
    may_miss, may_leave = matcher(policy.allow_missing), matcher(policy.allow_unused)
    missing = [name for name in missing if not (may_miss(name) or (supply.plan and supply.plan.leaves(name)))]
    unused = [name for name in spare if not any(map(may_leave, (name, *supply.sources([name]))))]
    unused += [name for name in supply.unused if not may_leave(name)]
    slots = template.slots
    misshapen = [name for name, tensor in supply.tensors.items() if name in slots and tensor.shape != slots[name].shape]
    if missing or unused or misshapen:
        raise LoadError(complaint(supply, template, missing, unused, misshapen))


def _report(supply: Supply, members: Mapping[str, Sequence[Slot]], final: Mapping[str, Tensor]) -> Report:
    """`members` has each tie under the name of the tensor that fills it."""
    plan, size = supply.plan, sum(final[name].nbytes for name in members)
    report = Report(
        unused=[*supply.unused], dropped=[*supply.dropped], nbytes=size, lossy=[*plan.lossy] if plan else []
    )
    cast_by_recipe = set(plan.report.cast if plan else ())
    for name, tie in members.items():
        names = [slot.name for slot in tie]
        (report.loaded if supply.ancestry.get(name, [name]) else report.initialized).extend(names)
        if final[name].type != supply.tensors[name].type or name in cast_by_recipe:
            report.cast.extend(names)
    return report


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
    return {name: cast(tensor, types[name], name, policy.overflow) for name, tensor in given.items()}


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
    verdicts: list[bool] = []

    def compare(index: int, region: Region, ours: np.ndarray, theirs: np.ndarray) -> None:
        verdicts.append(np.array_equal(ours, theirs) or np.array_equal(ours, theirs, equal_nan=True))

    reading.scan([first], compare, [second])
    return all(verdicts)
