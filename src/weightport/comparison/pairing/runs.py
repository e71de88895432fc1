"""A trace seen as a timeline of arrays that cross the boundaries of modules."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from weightport.comparison.arrays.hashes import ValueHash
from weightport.comparison.arrays.numerics import SINGLE, is_float, spacing
from weightport.tensors.strided import InMemory
from weightport.tracing import Call, Trace, Weight

# A dtype that fewer tensors than this have is an exception within its model, not the model's precision.
_WIDELY_USED = 0.2
# How far back a module with very many children is searched for the arrays that it is working on.
_MEMORY = 40


@dataclass(frozen=True, eq=False)
class Use:
    """An array entering or leaving a call. What the run returned leaves no call."""

    time: int
    call: Call | None
    is_output: bool
    name: str
    array: np.ndarray


class Run:
    """A *layer* is a call that has weights, and no such call inside it. An array's *author* is the call whose own code
    hands it over: the call that returns it, or the parent of the call that takes it."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.timeline: list[Use] = []
        self._crossing: dict[tuple[Call | None, bool], list[Use]] = defaultdict(list)
        self._uses: dict[int, list[Use]] = defaultdict(list)
        self._scopes: dict[Call | None, list[Use]] = defaultdict(list)
        self._families: dict[int, ValueHash] = {}
        self._real_pairs: dict[int, np.ndarray] = {}
        for call, is_output in self._boundaries():
            arrays = trace.outputs if call is None else call.outputs if is_output else call.inputs
            for name, array in arrays.items():
                if array.size and (array.dtype.kind in "biuc" or is_float(array)):
                    self._record(Use(len(self.timeline), call, is_output, name, self._real(array)))

    def inputs(self, call: Call) -> list[Use]:
        return self._crossing[call, False]

    def outputs(self, call: Call | None) -> list[Use]:
        return self._crossing[call, True]

    def beside(self, use: Use, call: Call) -> list[Use]:
        """The outputs of `call` if `use` is an output, and otherwise its inputs."""
        return self._crossing[call, use.is_output]

    def uses(self, use: Use) -> list[Use]:
        """Every crossing of the same array, in order."""
        return self._uses[id(use.array)]

    def origin(self, use: Use) -> Use:
        return self.uses(use)[0]

    @cached_property
    def values(self) -> list[Use]:
        """The first crossing of each array."""
        return [uses[0] for uses in self._uses.values()]

    def family(self, use: Use) -> ValueHash:
        """Equal for arrays that are reshapes, transposes or exact casts of each other."""
        if id(use.array) not in self._families:
            self._families[id(use.array)] = ValueHash.of(use.array)
        return self._families[id(use.array)]

    def relatives(self, use: Use) -> list[Use]:
        """Every crossing of any array in the family, in order."""
        return self._relatives[self.family(use)]

    def author(self, use: Use) -> Call | None:
        """None for the run itself."""
        return use.call if use.is_output or use.call is None else self.parent(use.call)

    def sources(self, use: Use) -> list[Use]:
        """The arrays that the author had in hand, latest first: its inputs, and its children's inputs and outputs."""
        author = self.author(use)
        scope = self._scopes[author]
        end = self._place_in_scope[use]
        earlier = [*reversed(scope[max(0, end - _MEMORY) : end]), *(self.inputs(author) if author else ())]
        distinct: dict[int, Use] = {}
        for source in earlier:
            is_fellow = source.call is use.call and source.is_output == use.is_output
            if not is_fellow and source.array is not use.array:
                distinct.setdefault(id(source.array), source)
        return list(distinct.values())

    def parent(self, call: Call) -> Call | None:
        return None if call.parent is None else self.trace.calls[call.parent]

    def lineage(self, call: Call | None) -> Iterator[Call]:
        """The call and those around it, from the inside out."""
        while call is not None:
            yield call
            call = self.parent(call)

    def subtree(self, call: Call) -> Iterator[Call]:
        yield call
        for child in self.trace.children(call):
            yield from self.subtree(child)

    @cached_property
    def calls_by_end(self) -> list[Call]:
        return [call for call, is_end in self._boundaries() if call and is_end]

    @cached_property
    def layers(self) -> dict[Call, None]:
        owners = [call for call in self.trace.calls if call.weights]
        outer = {around for call in owners for around in self.lineage(self.parent(call))}
        return dict.fromkeys(call for call in owners if call not in outer)

    def is_function(self, call: Call | None) -> bool:
        """Whether the call has neither weights nor children, as an activation or a reshape."""
        return call is not None and not call.weights and not self.trace.children(call)

    def weights(self, call: Call | None) -> list[Weight]:
        """The call's own floating-point weights, if the trace has their values."""
        return [weight for weight in call.weights.values() if weight.name in self.stored] if call else []

    def read(self, weight: Weight) -> np.ndarray:
        tensor = weight.select(self.stored[weight.name])
        return tensor.array.view(tensor.dtype) if isinstance(tensor, InMemory) else np.asarray(tensor)

    def read_all(self, call: Call | None) -> dict[str, np.ndarray]:
        """The values of the call's own weights, by their stored names."""
        return {str(weight): self.read(weight) for weight in self.weights(call)}

    def shape(self, weight: Weight) -> tuple[int, ...]:
        sliced = [axis for axis, position in enumerate(weight.index) if position is not None]
        return tuple(size for axis, size in enumerate(self.stored[weight.name].shape) if axis not in sliced)

    @cached_property
    def stored(self) -> dict[str, Any]:
        return {name: tensor for name, tensor in self.trace.weights.items() if is_float(tensor) and all(tensor.shape)}

    @cached_property
    def weight_dtype(self) -> np.dtype[Any]:
        return _coarsest_common([tensor.dtype for tensor in self.stored.values()])

    def spacing(self, share: float = _WIDELY_USED) -> float:
        """The relative size of a rounding step, going by the dtypes of at least that share of the activations."""
        activations = _coarsest_common([use.array.dtype for use in self.values if is_float(use.array)], share)
        return max(spacing(activations), spacing(self.weight_dtype))

    def _boundaries(self) -> Iterator[tuple[Call | None, bool]]:
        running: list[Call] = []
        for call in self.trace.calls:
            while running and running[-1].index != call.parent:
                yield running.pop(), True
            running.append(call)
            yield call, False
        yield from ((call, True) for call in reversed(running))
        yield None, True

    def _real(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind != "c":
            return array
        return self._real_pairs.setdefault(id(array), np.stack([array.real, array.imag], axis=-1))

    def _record(self, use: Use) -> None:
        self.timeline.append(use)
        self._crossing[use.call, use.is_output].append(use)
        self._uses[id(use.array)].append(use)
        if use.call is not None:
            self._scopes[self.parent(use.call)].append(use)

    @cached_property
    def _place_in_scope(self) -> dict[Use, int]:
        """How many crossings of the author's children come before each use."""
        places = {use: len(self._scopes[use.call]) for use in self.timeline if use.is_output}
        for scope in self._scopes.values():
            places.update((use, place) for place, use in enumerate(scope) if not use.is_output)
        return places

    @cached_property
    def _relatives(self) -> dict[ValueHash, list[Use]]:
        relatives = defaultdict(list)
        for use in self.timeline:
            relatives[self.family(use)].append(use)
        return relatives


def _coarsest_common(dtypes: list[np.dtype[Any]], share: float = _WIDELY_USED) -> np.dtype[Any]:
    common = [dtype for dtype, count in Counter(dtypes).items() if count >= share * len(dtypes)]
    return max((dtype for dtype in common if spacing(dtype) > SINGLE), key=spacing, default=np.dtype(np.float32))
