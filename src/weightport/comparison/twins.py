"""Finds each weight of the port among the reference's by its values alone, however it was transposed or fused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weightport.comparison.numerics import spacing
from weightport.comparison.runs import Run
from weightport.comparison.tallies import Tally, tallies_of_parts
from weightport.tracing import Call, Weight


@dataclass
class Holdings:
    """The weights of one run, by the values that they hold."""

    run: Run
    dtype: np.dtype[Any]
    owners: dict[Weight, list[Call]] = field(default_factory=dict)
    tallies: dict[Weight, Tally] = field(default_factory=dict)
    contents: dict[Weight, set[Tally]] = field(default_factory=dict)
    """The weight's own tally, and those of its parts that are whole weights of the other run."""
    holders: dict[Tally, list[Weight]] = field(default_factory=lambda: defaultdict(list))
    constants: set[Weight] = field(default_factory=set)
    """Weights with one value throughout, which could be anyone's."""

    def __post_init__(self) -> None:
        for call in self.run.trace.calls:
            for weight in self.run.weights(call):
                self.owners.setdefault(weight, []).append(call)
        used = {weight.name for weight in self.owners}
        self.owners.update((Weight(name), []) for name in self.run.stored if name not in used)
        for weight in self.owners:
            values = self.run.read(weight)
            self.tallies[weight] = Tally.of(values, self.dtype)
            self._add(weight, self.tallies[weight])
            if _is_constant(values):
                self.constants.add(weight)

    def find_parts(self, other: Holdings) -> None:
        """Look inside the weights that have no twin for the other run's weights that have none."""
        wanted = {tally for tally in other.tallies.values() if tally not in self.holders}
        sizes = {tally.size for tally in wanted}
        for weight, tally in self.tallies.items():
            if tally not in other.holders and any(size < tally.size for size in sizes):
                for part in wanted.intersection(tallies_of_parts(self.run.read(weight), sizes, self.dtype)):
                    self._add(weight, part)

    def twins(self, weight: Weight, other: Holdings) -> list[Weight]:
        """The other run's weights that hold the same values as `weight`, or part of them, or those and more."""
        return list(
            dict.fromkeys(twin for tally in sorted(self.contents[weight]) for twin in other.holders.get(tally, ()))
        )

    def is_within(self, weight: Weight, other: Holdings, among: Collection[Weight]) -> bool:
        """Whether some of the other run's weights hold all the values of `weight` between them."""
        shared = (tally for tally in self.contents[weight] for twin in other.holders.get(tally, ()) if twin in among)
        return sum(tally.size for tally in shared) >= self.tallies[weight].size

    def orphans(self, other: Holdings) -> list[Weight]:
        """The weights with values that the other run has nowhere."""
        whole = (weight for weight, tally in self.tallies.items() if tally not in other.holders)
        return [weight for weight in whole if not self.is_within(weight, other, self.twins(weight, other))]

    def _add(self, weight: Weight, tally: Tally) -> None:
        self.contents.setdefault(weight, set()).add(tally)
        self.holders[tally].append(weight)


def take_stock(reference: Run, port: Run) -> tuple[Holdings, Holdings]:
    # Rounding both sides alike makes a bfloat16 weight equal to the float32 one that it came from.
    dtype = max(reference.weight_dtype, port.weight_dtype, key=spacing)
    with ThreadPoolExecutor(2) as pool:
        theirs, ours = pool.map(Holdings, (reference, port), (dtype, dtype))
    theirs.find_parts(ours)
    ours.find_parts(theirs)
    return theirs, ours


def _is_constant(values: np.ndarray) -> bool:
    return bool(values.flat[0] == values.flat[-1] and (values == values.flat[0]).all())
