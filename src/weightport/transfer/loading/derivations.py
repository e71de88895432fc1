"""Carries a whole source from one convention to another, choosing a translation for each layer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from weightport.frameworks import Slot
from weightport.frameworks.conventions.forms import Misfit
from weightport.frameworks.conventions.layers import CUSTOM, UNKNOWN
from weightport.tensors.tensor import Tensor
from weightport.transfer.loading.sides import Key, Reading, Side
from weightport.transfer.loading.translations import KINDS_WITH_LAYOUT, Sample, Translation, sample_as_is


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
        self.doubts: dict[str, list[str]] = {}
        """The layers that fit in more ways than one, with those ways."""
        self.dropped: list[str] = []
        self._displaced: list[str] = []
        for path in target.leaves:
            if candidates := [found for found in self._candidates(path) if self.made.keys().isdisjoint(found.made)]:
                chosen = self._choose(candidates)
                self.made |= chosen.made
                self.translations |= dict.fromkeys(chosen.made, chosen)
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

    def _choose(self, candidates: Sequence[Translation]) -> Translation:
        score = max(found.score for found in candidates)
        first, *others = best = [found for found in candidates if found.score == score]
        path = next(iter(first.made)).rpartition(".")[0]
        wanted = [form for pattern, form in self._choices.items() if fnmatchcase(path, pattern)]
        if chosen := next((found for form in wanted for found in best if found.label == form), None):
            return chosen
        if first.is_handwritten and first.fits_reordered:
            self.doubts[path] = [first.label, "a handwritten layer with its axes in another order"]
        elif first.fits and not all(map(first.agrees_with, others)):
            self.doubts[path] = list(dict.fromkeys(found.label for found in best))
        return first
