"""Runs a private copy of the target with guessed weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from weightport import frameworks
from weightport.inference.layers.layer import Part
from weightport.inference.matches.links import Link
from weightport.inference.matches.match import Match
from weightport.recipes import apply_ops
from weightport.tensors.casts import cast
from weightport.tensors.derived import zeros
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.tracing import Trace, Weight, trace


class Runner:
    def __init__(
        self, model: Any, run: Callable[[Any], Any], source: Mapping[str, Tensor], fixed: Mapping[str, Tensor]
    ) -> None:
        """`fixed` holds the tensors that hints have settled."""
        self._run, self._source = run, source
        self._original = frameworks.Template(model).slots
        self._template = frameworks.Template(frameworks.copy(model))
        self._loaded: dict[Weight, object] = {}
        self._stacks: dict[str, np.ndarray] = {}
        self._fill({name: self._own(name) for name, slot in self._original.items() if slot.is_abstract} | dict(fixed))

    def source_values(self, weight: Weight) -> Tensor:
        return weight.select(self._source[weight.name])

    def own_values(self, weight: Weight) -> Tensor:
        return weight.select(self._own(weight.name))

    def run(self, matches: Iterable[Match], limit: int | None, disturbed: Part | None = None) -> Trace:
        """Run at least `limit` calls, with noise added to the tensor `disturbed`."""
        started = (match for match in matches if not (limit and match.first.call) or match.first.call.index < limit)
        return trace(self.load(started, disturbed), self._run, weights=False, products=True, limit=limit)

    def load(self, matches: Iterable[Match], disturbed: Part | None = None) -> Any:
        """The private copy with these matches' weights. Only what has changed is written."""
        changed: dict[str, Tensor] = {}
        for link in (link for match in matches for link in match.links):
            changed |= self._changes(link, disturbed if disturbed in (*link.sources, *link.targets) else None)
        self._fill(changed)
        return self._template.tree

    def _changes(self, link: Link, disturbed: Part | None) -> dict[str, Tensor]:
        state = (link, disturbed)
        if all(self._loaded.get(part.weight) == state for part in link.targets):
            return {}
        self._loaded.update((part.weight, state) for part in link.targets)
        sources = [_disturb(self.source_values(part.weight), part is disturbed) for part in link.sources]
        if link.sources:
            made = apply_ops(link.ops, sources, len(link.targets)) if link.ops else sources
        else:
            own = [self.own_values(part.weight) for part in link.targets]
            made = [zeros(tensor.shape, tensor.type) for tensor in own] if link.ops else own
        return {
            part.weight.name: self._whole(part.weight, _disturb(tensor, part is disturbed))
            for part, tensor in zip(link.targets, made, strict=True)
        }

    def _whole(self, weight: Weight, tensor: Tensor) -> Tensor:
        """The stored tensor that has this one as a slice, or else this one."""
        if not weight.index:
            return tensor
        if weight.name not in self._stacks:
            self._stacks[weight.name] = self._own(weight.name).numpy()
        stack = self._stacks[weight.name]
        stack[tuple(slice(None) if position is None else position for position in weight.index)] = tensor.numpy()
        return InMemory(stack)

    def _own(self, name: str) -> Tensor:
        """The model's own values, or random ones if it has none."""
        slot = self._original[name]
        if not slot.is_abstract:
            return slot.tensor()
        return InMemory(np.random.default_rng(0).uniform(0, 0.1, slot.shape).astype(slot.type.numpy))

    def _fill(self, tensors: Mapping[str, Tensor]) -> None:
        if tensors:
            casts = {
                name: cast(tensor, self._original[name].type, name, "saturate") for name, tensor in tensors.items()
            }
            tree = frameworks.fill(self._template, casts)
            if any(slot.is_abstract for slot in self._template.slots.values()):
                self._template = frameworks.Template(tree)


def _disturb(tensor: Tensor, is_chosen: bool) -> Tensor:
    if not is_chosen:
        return tensor
    values = tensor.numpy().astype(np.float32)
    size = float(np.sqrt(np.mean(np.square(values)))) or 1.0
    noise = np.random.default_rng(0).standard_normal(values.shape, np.float32)
    return InMemory(np.asarray(values + size * noise, tensor.dtype))
