"""Finds each weight of the port among the reference's by its values alone, however it was transposed or fused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weightport.comparison.arrays.hashes import BULK, ValueHash, parts_among
from weightport.comparison.arrays.numerics import spacing
from weightport.comparison.pairing.runs import Run
from weightport.tracing import Call, Weight


@dataclass
class WeightIndex:
    """The weights of one run, by the values that they hold."""

    run: Run
    dtype: np.dtype[Any]
    owners: dict[Weight, list[Call]] = field(default_factory=dict)
    hashes: dict[Weight, ValueHash] = field(default_factory=dict)
    contents: dict[Weight, set[ValueHash]] = field(default_factory=dict)
    """The weight's own hash, and those of its parts that are whole weights of the other run."""
    holders: dict[ValueHash, list[Weight]] = field(default_factory=lambda: defaultdict(list))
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
            self.hashes[weight] = ValueHash.of(values, self.dtype)
            self._add(weight, self.hashes[weight])
            if _is_constant(values):
                self.constants.add(weight)

    def find_parts(self, other: WeightIndex) -> None:
        """Look inside the weights that have no twin for the other run's weights that have none."""
        wanted = {digest for digest in other.hashes.values() if digest not in self.holders}
        for weight, digest in self.hashes.items():
            if digest not in other.holders and wanted:
                self._add_parts(weight, parts_among(self.run.read(weight), wanted, self.dtype))

    def twins(self, weight: Weight, other: WeightIndex) -> list[Weight]:
        """The other run's weights that hold the same values as `weight`, or part of them, or those and more."""
        return list(
            dict.fromkeys(twin for digest in sorted(self.contents[weight]) for twin in other.holders.get(digest, ()))
        )

    def is_within(self, weight: Weight, other: WeightIndex, among: Collection[Weight]) -> bool:
        """Whether some of the other run's weights hold the values of `weight` between them."""
        shared = (digest for digest in self.contents[weight] for twin in other.holders.get(digest, ()) if twin in among)
        return sum(digest.size for digest in shared) >= BULK * self.hashes[weight].size

    def orphans(self, other: WeightIndex) -> list[Weight]:
        """The weights with values that the other run has nowhere."""
        whole = (weight for weight, digest in self.hashes.items() if digest not in other.holders)
        return [weight for weight in whole if not self.is_within(weight, other, self.twins(weight, other))]

    def _add_parts(self, weight: Weight, parts: Iterable[ValueHash]) -> None:
        left = self.hashes[weight].size
        for part in parts:
            if part not in self.contents[weight]:
                self._add(weight, part)
                left -= part.size
            if left == 0:
                return

    def _add(self, weight: Weight, digest: ValueHash) -> None:
        self.contents.setdefault(weight, set()).add(digest)
        self.holders[digest].append(weight)


def index_weights(reference: Run, port: Run) -> tuple[WeightIndex, WeightIndex]:
    # Rounding both sides alike makes a bfloat16 weight equal to the float32 one that it came from.
    dtype = max(reference.weight_dtype, port.weight_dtype, key=spacing)
    with ThreadPoolExecutor(2) as pool:
        theirs, ours = pool.map(WeightIndex, (reference, port), (dtype, dtype))
    theirs.find_parts(ours)
    ours.find_parts(theirs)
    return theirs, ours


def _is_constant(values: np.ndarray) -> bool:
    return bool(values.flat[0] == values.flat[-1] and (values == values.flat[0]).all())
