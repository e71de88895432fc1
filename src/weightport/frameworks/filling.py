"""Writes tensors into a model or tree, with no second copy of it in memory."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightport.core.errors import LoadError
from weightport.frameworks.base import Device, Landing, OnDevice
from weightport.frameworks.slots import Slot, Template
from weightport.frameworks.walking import Node, is_in_mutable_module, put
from weightport.tensors.casts import cast
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor

_ROUND_BYTES = 128 << 20  # New arrays are made this much at a time, so that the old ones go as they come.


def fill(template: Template, tensors: Mapping[str, Tensor], *, device: Any = None) -> Any:
    """The template's tree with these tensors, in their own dtypes, in some of its slots. One member fills a tie.

    Mutable modules and torch tensors are filled in place, and only once every value has passed its checks. Everything
    else comes back new, as does a module with abstract arrays. `device` is for arrays that have no place yet.
    """
    _swap_in_twins(template)
    given = ((tie, next((slot.name for slot in tie if slot.name in tensors), None)) for tie in template.ties())
    jobs = [_Job.of(tie, name, tensors[name], device) for tie, name in given if name is not None]
    if any(job.landing.in_place or job.replaces_array for job in jobs):
        _check(jobs)
    for members in _rounds(jobs):
        put(_run(members))
    return template.tree


def copy(model: Any) -> Any:
    """A model that can be filled without changing this one."""
    template = Template(model)
    put([(node, node.container.copy(node.value)) for node in template.outermost_modules()])
    loose = [slot for slot in template.slots.values() if slot.node.owner is None]
    put([(slot.node, slot.array.detach().clone()) for slot in loose if slot.library.overwritten_memory(slot.array)])
    return template.tree


def apart_from(template: Template, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies of those tensors that filling the template would overwrite while they are being read."""
    live = {name: found for name, tensor in tensors.items() if (found := list(_addresses(tensor)))}
    spans = (slot.library.overwritten_memory(slot.array) for slot in template.slots.values() if live)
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


def _swap_in_twins(template: Template) -> None:
    modules = template.outermost_modules()
    if abstract := [node for node, slots in modules.items() if any(slot.is_abstract for slot in slots)]:
        put([(node, node.container.concrete_twin(node.value)) for node in abstract])
        template.take_apart(template.tree)


@dataclass(frozen=True)
class _Job:
    slots: Sequence[Slot]
    landing: Landing
    replaces_array: bool
    """Whether the new array takes the place of one in the user's own module."""

    @classmethod
    def of(cls, tie: Sequence[Slot], name: str, tensor: Tensor, device: Any) -> "_Job":
        slot = tie[0]
        if tensor.shape != slot.shape:
            raise LoadError(f"{name!r} has the shape {list(tensor.shape)}, but the model expects {list(slot.shape)}.")
        landing = slot.library.landing(slot.array, cast(tensor, slot.held_type(tensor.type), name), device)
        return cls(tie, landing, is_in_mutable_module(slot.node) and not (slot.is_abstract or landing.in_place))


def _by_device(jobs: Sequence[_Job]) -> dict[Device, list[_Job]]:
    groups: dict[Device, list[_Job]] = {}
    for job in jobs:
        groups.setdefault(job.landing.device, []).append(job)
    return groups


def _check(jobs: Sequence[_Job]) -> None:
    for place, members in _by_device(jobs).items():
        place.check([part for job in members for part in job.landing.parts])


def _rounds(jobs: list[_Job]) -> Iterator[list[_Job]]:
    """Takes the jobs out of the list, because they hold the old arrays."""
    jobs.reverse()
    while jobs:
        members, size = [], 0
        while jobs and size < _ROUND_BYTES:
            members.append(jobs.pop())
            if members[-1].replaces_array:
                size += sum(part.nbytes for part in members[-1].landing.parts)
        yield members
        members.clear()


def _run(jobs: Sequence[_Job]) -> Iterator[tuple[Node, Any]]:
    for place, members in _by_device(jobs).items():
        parts = [part for job in members for part in job.landing.parts]
        place.fill(parts, [destination for job in members for destination in job.landing.allocate()])
        for job in members:
            array = job.landing.finish()
            yield from ((slot.node, slot.array if job.landing.in_place else array) for slot in job.slots)
