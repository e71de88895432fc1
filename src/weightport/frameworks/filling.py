"""Writes tensors into a model or tree, with no second copy of it in memory."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from weightport.core.errors import LoadError
from weightport.frameworks.base import Arrays, OnDevice, Pairs
from weightport.frameworks.slots import Slot, Template
from weightport.frameworks.walking import is_in_mutable_module, put
from weightport.tensors.casts import cast
from weightport.tensors.strided import InMemory, Stored
from weightport.tensors.tensor import Tensor

_ROUND_BYTES = 128 << 20  # A module's arrays are replaced this much at a time, so that the old go as the new come.


class _Job(NamedTuple):
    tie: Sequence[Slot]
    tensor: Tensor
    slot: Slot
    """The member of the tie that stands for it."""

    @property
    def is_overwritten(self) -> bool:
        return self.slot.library.is_overwritten(self.slot.array, self.tensor.type)

    @property
    def frees_memory(self) -> bool:
        """Whether a new array takes the place of one in the user's own module."""
        return is_in_mutable_module(self.slot.node) and not (self.is_overwritten or self.slot.is_abstract)


def fill(template: Template, tensors: Mapping[str, Tensor], *, device: Any = None) -> Any:
    """The template's tree with these tensors, in their own dtypes, in some of its slots. One member fills a tie.

    Mutable modules and torch tensors are filled in place, and only once every value has passed its checks. Everything
    else comes back new, as does a module with abstract arrays. `device` is for arrays that have no place yet.
    """
    _copy_abstract_modules(template, device)
    first, *later = _rounds(_jobs(template, tensors))
    unchecked = [job for jobs in later for job in jobs]  # The first round is checked as it is staged.
    for library, group in _by_library(unchecked).items():
        library.check(_pairs(group), device)
    for jobs in (first, *later):
        _run(jobs, device)
    return template.tree


def copy(model: Any) -> Any:
    """A model that can be filled without changing this one."""
    template = Template(model)
    put([(node, node.container.copy(node.value)) for node in template.outermost_modules()])
    loose = [slot for slot in template.slots.values() if slot.node.owner is None]
    put([(slot.node, slot.array.detach().clone()) for slot in loose if slot.library.overwritten_memory(slot.array)])
    return template.tree


def copies_of_overwritten(template: Template, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of those tensors that filling the template would overwrite while they are being read."""
    others = ((name, tensor) for name, tensor in tensors.items() if not isinstance(tensor, Stored))
    live = {name: found for name, tensor in others if (found := list(_addresses(tensor)))}
    if not live:
        return {}
    spans = (slot.library.overwritten_memory(slot.array) for slot in template.slots.values())
    starts, stops = (sorted(ends) for ends in zip((0, 0), *((span.start, span.stop) for span in spans), strict=True))
    return {
        name: InMemory(tensors[name].numpy())
        for name, addresses in live.items()
        if any(bisect_right(starts, address) > bisect_right(stops, address) for address in addresses)
    }


def _addresses(tensor: Tensor) -> Iterator[int]:
    if isinstance(tensor, InMemory):
        yield tensor.array.__array_interface__["data"][0]
    elif isinstance(tensor, OnDevice):
        yield tensor.address
    for source in tensor.inputs:
        yield from _addresses(source)


def _copy_abstract_modules(template: Template, device: Any) -> None:
    if abstract := template.abstract_modules():
        put([(node, node.container.concrete_copy(node.value, device)) for node in abstract])
        template.take_apart(template.tree)


def _jobs(template: Template, tensors: Mapping[str, Tensor]) -> Iterator[_Job]:
    for tie in template.ties:
        for slot in tie:
            if slot.name in tensors:
                yield _Job(tie, _fitted(tensors[slot.name], slot), slot)
                break


def _fitted(tensor: Tensor, slot: Slot) -> Tensor:
    if tensor.shape != slot.shape:
        raise LoadError(f"{slot.name!r} has the shape {list(tensor.shape)}, but the model expects {list(slot.shape)}.")
    return tensor if tensor.type is slot.type else cast(tensor, slot.held_type(tensor.type), slot.name)


def _rounds(jobs: Iterator[_Job]) -> list[list[_Job]]:
    """Only the jobs that free memory wait for later rounds, because a checksummed tensor is then read twice."""
    is_large = cache(lambda library: library.bytes_in_use() > _ROUND_BYTES)
    rounds: list[list[_Job]] = [[]]
    size = 0
    for job in jobs:
        if not (is_large(job.slot.library) and job.frees_memory):
            rounds[0].append(job)
            continue
        if size >= _ROUND_BYTES:
            rounds.append([])
            size = 0
        rounds[-1].append(job)
        size += job.tensor.nbytes
    return rounds


def _run(jobs: Sequence[_Job], device: Any) -> None:
    staged = [(group, library.stage(_pairs(group), device)) for library, group in _by_library(jobs).items()]
    changes = []
    for group, commit in staged:
        # The members of a tie may be distinct objects on the same memory. If that is overwritten, they stay so.
        stay = [len(job.tie) > 1 and job.is_overwritten for job in group]
        for job, stays, array in zip(group, stay, commit(), strict=True):
            changes += [(slot.node, slot.array if stays else array) for slot in job.tie]
    put(changes)


def _by_library(jobs: Sequence[_Job]) -> dict[Arrays, list[_Job]]:
    groups: dict[Arrays, list[_Job]] = {}
    for job in jobs:
        groups.setdefault(job.slot.library, []).append(job)
    return groups


def _pairs(jobs: Sequence[_Job]) -> Pairs:
    return [(job.slot.array, job.tensor) for job in jobs]
