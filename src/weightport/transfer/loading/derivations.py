"""Carries a whole source from one convention to another, choosing a translation for each layer."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from weightport.frameworks import Slot
from weightport.frameworks.conventions.forms import Misfit
from weightport.frameworks.conventions.layers import CUSTOM, UNKNOWN
from weightport.tensors.tensor import Tensor
from weightport.transfer.loading.sides import Key, Reading, Side
from weightport.transfer.loading.translations import KINDS_WITH_LAYOUT, Sample, Translation, sample_as_is


@dataclass(frozen=True)
class _Decision:
    """How to read a layer on each side."""

    source: Reading
    target: Reading
    doubts: Sequence[str] = ()


class Derivation:
    """A source's tensors under a model's names and in its layouts. `choices` is the `layers` option."""

    def __init__(
        self,
        source: Side,
        target: Side,
        tensors: Mapping[str, Tensor],
        slots: Mapping[str, Slot],
        choices: Mapping[str, str],
    ) -> None:
        self.source, self.target, self.tensors, self._slots, self._choices = source, target, tensors, slots, choices
        self.made: dict[str, tuple[Tensor, Sequence[str]]] = {}
        self.translations: dict[str, Translation] = {}
        """By slot."""
        self.doubts: dict[str, Sequence[str]] = {}
        """The layers that fit in more ways than one, with those ways."""
        self.dropped: list[str] = []
        self._displaced: list[str] = []
        decided: dict[Hashable, _Decision | None] = {}  # A model has many layers, but few that differ.
        for path in filter(source.leaves.__contains__, target.leaves):
            if (signature := self._signature(path)) not in decided:
                decided[signature] = self._decide(path)
            if decision := decided[signature]:
                self._translate(path, decision)
        self._pass_on_the_rest()
        self.fitting = sum(name in slots and made.shape == slots[name].shape for name, (made, _) in self.made.items())

    def unused(self) -> list[str]:
        return [name for layer in self._layers() for name in layer.partly_used()] + self._displaced

    def agrees_with(self, other: "Derivation", name: str) -> bool:
        ours, theirs = self.translations.get(name), other.translations.get(name)
        if ours and theirs and (ours.source, ours.target) == (theirs.source, theirs.target):
            return True
        return self._sample(name) == other._sample(name)

    def keeps(self, name: str) -> bool:
        """Whether a tensor goes to the slot of its name as it is."""
        return self._sample(name) == sample_as_is(name, self.tensors[name])

    def _sample(self, name: str) -> Sample:
        if name in self.translations:
            return self.translations[name].sample(name)
        if name not in self.made:
            return None
        tensor, (source,) = self.made[name]
        return sample_as_is(source, tensor)

    def _layers(self) -> list[Translation]:
        return list(dict.fromkeys(self.translations.values()))

    def _pass_on_the_rest(self) -> None:
        """What belongs to no known layer keeps its layout."""
        taken = {name for _, sources in self.made.values() for name in sources}
        bookkeeping = {name for layer in self._layers() for name in layer.bookkeeping}
        targets = {name: self.target.names.get(key, name) for key, name in self.source.names.items()}
        for name in (name for name in self.tensors if name not in taken):
            target = name if name in self._slots else targets.get(name, name)
            if name in bookkeeping and (target in self.made or target not in self._slots):
                self.dropped.append(name)
            elif target in self.made:
                self._displaced.append(name)
            else:
                self.made[target] = (self.tensors[name], [name])

    def _signature(self, path: Key) -> Hashable:
        """All that the decision for a layer depends on."""
        source, target = self.source, self.target
        given = [
            (leaf, self.tensors[name].shape, source.layers.get(name)) for leaf, name in source.leaves[path].items()
        ]
        wanted = [
            (leaf, self._slots[name].shape, target.layers.get(name), name in self.made, *self._chosen_forms(name))
            for leaf, name in target.leaves[path].items()
        ]
        return tuple(given), tuple(wanted)

    def _chosen_forms(self, name: str) -> list[str]:
        return [form for pattern, form in self._choices.items() if fnmatchcase(name.rpartition(".")[0], pattern)]

    def _translate(self, path: Key, decision: _Decision) -> None:
        source, target = self.source.moved(decision.source, path), self.target.moved(decision.target, path)
        translation = Translation(source, target, self.tensors, self._slots)
        self.made |= translation.made
        self.translations |= dict.fromkeys(translation.made, translation)
        if decision.doubts:
            self.doubts[next(iter(translation.made)).rpartition(".")[0]] = decision.doubts

    def _candidates(self, path: Key) -> Iterator[Translation]:
        sources = list(self.source.readings(path))
        for target in self.target.readings(path):
            for source in sources:
                if source.form.kind == target.form.kind and self._is_plausible(source, target):
                    with suppress(Misfit):
                        found = Translation(source, target, self.tensors, self._slots)
                        if found.made and (found.fits or not found.is_handwritten):
                            yield found

    def _is_plausible(self, source: Reading, target: Reading) -> bool:
        if CUSTOM in (source.layer, target.layer) and target.form.kind not in ("norm", "embedding"):
            # Only a built-in layer on the other side says what a handwritten one is.
            is_vouched_for = source.layer not in (UNKNOWN, CUSTOM) or target.layer != CUSTOM
            return is_vouched_for and target.form.kind in KINDS_WITH_LAYOUT
        # Between Linen and NNX a layer keeps its form, unless both sides show theirs.
        is_same_table = self.source.convention.forms is self.target.convention.forms
        return not is_same_table or source.form is target.form or UNKNOWN not in (source.layer, target.layer)

    def _decide(self, path: Key) -> _Decision | None:
        candidates = [found for found in self._candidates(path) if self.made.keys().isdisjoint(found.made)]
        if not candidates:
            return None
        score = max(found.score for found in candidates)
        first, *others = best = [found for found in candidates if found.score == score]
        wanted = self._chosen_forms(next(iter(first.made)))
        if chosen := next((found for form in wanted for found in best if found.label == form), None):
            return _Decision(chosen.source, chosen.target)
        doubts = []
        if first.is_handwritten and first.fits_reordered:
            doubts = [first.label, "a handwritten layer with its axes in another order"]
        elif first.fits and not all(map(first.agrees_with, others)):
            doubts = list(dict.fromkeys(found.label for found in best))
        return _Decision(first.source, first.target, doubts)
