"""Carries each layer from one convention to another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from zlib import crc32

import numpy as np

from weightport.core.dtypes import DTYPES
from weightport.frameworks import Slot
from weightport.frameworks.conventions.forms import Misfit
from weightport.frameworks.conventions.layers import CUSTOM
from weightport.tensors.derived import External
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor
from weightport.transfer.loading.sides import Key, Reading, Side

_WITH_LAYOUT = ("linear", "conv", "conv_transpose")


@dataclass(frozen=True)
class Translation:
    """One layer, read in one form and written in another."""

    source: Reading
    target: Reading
    made: dict[str, tuple[Tensor, list[str]]]
    unused: list[str]
    dropped: list[str]
    score: tuple[int, int]

    @classmethod
    def of(
        cls, source: Reading, target: Reading, tensors: Mapping[str, Tensor], slots: Mapping[str, Slot]
    ) -> "Translation":
        decoded = source.form.decode({leaf: tensors[name] for leaf, name in source.names.items()}, source.layer)
        roles = {role: tensor for found in decoded.values() for role, tensor in found.items()}
        homes = {role: source.names[leaf] for leaf, found in decoded.items() for role in found}
        made, placed = {}, set()
        for leaf in target.form.leaves:
            slot = slots.get(target.names.get(leaf.name))  # type: ignore[arg-type]
            if slot and (tensor := leaf.encode(roles, slot.shape, slot.type, target.layer)):
                used = [role for terms in leaf.parts for role in terms if role in roles]
                made[slot.name] = (tensor, list(dict.fromkeys(homes[role] for role in used)))
                placed.update(used)
        begun = {homes[role] for role in placed}
        # A part of a tensor that has no place, such as a GRU's last bias in NNX, does no harm if it is zero.
        left = [
            role for role in roles if role not in placed and (homes[role] not in begun or roles[role].numpy().any())
        ]
        fitting = sum(tensor.shape == slots[name].shape for name, (tensor, _) in made.items())
        dropped = [source.names[leaf] for leaf, found in decoded.items() if not found]
        return cls(
            source, target, made, list(dict.fromkeys(homes[role] for role in left)), dropped, (fitting, len(made))
        )

    @property
    def label(self) -> str:
        """The name by which the `layers` option chooses this translation."""
        unknown = [side.form.name for side in (self.source, self.target) if side.layer.form != side.form.name]
        return max(unknown, key=len, default=self.target.form.name)

    @property
    def has_custom_layout(self) -> bool:
        return self.source.form.kind in _WITH_LAYOUT and CUSTOM in (self.source.layer, self.target.layer)


@dataclass
class Derivation:
    """A source's tensors under a model's names and in its layouts."""

    source: Side
    target: Side
    tensors: Mapping[str, Tensor]
    slots: Mapping[str, Slot]
    choices: Mapping[str, str]
    """The form of the layers whose paths match a pattern, where nothing else shows it."""
    made: dict[str, tuple[Tensor, Sequence[str]]] = field(default_factory=dict)
    translations: dict[str, Translation] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    doubts: dict[str, list[str]] = field(default_factory=dict)
    """The layers that fit in more ways than one, with those ways."""

    def __post_init__(self) -> None:
        taken: set[str] = set()
        for path in self.target.layer_paths():
            candidates = [found for found in self._candidates(path) if self.made.keys().isdisjoint(found.made)]
            if candidates:
                chosen = self._choose(candidates)
                self.made |= chosen.made
                self.translations |= dict.fromkeys(chosen.made, chosen)
                self.unused += chosen.unused
                self.dropped += chosen.dropped
                taken.update(chosen.source.names.values())
        self._pass_on([name for name in self.tensors if name not in taken])

    def _pass_on(self, names: Sequence[str]) -> None:
        """What belongs to no known layer keeps its layout."""
        targets = {name: self.target.names.get(key, name) for key, name in self.source.names.items()}
        for name in names:
            target = name if name in self.slots else targets.get(name, name)
            if target in self.made:
                self.unused.append(name)
            else:
                self.made[target] = (self.tensors[name], [name])

    def _candidates(self, path: Key) -> Iterator[Translation]:
        sources = list(self.source.readings(path))
        for target in self.target.readings(path):
            for source in sources:
                if source.form.kind == target.form.kind and self._is_plausible(source, target):
                    try:
                        found = Translation.of(source, target, self.tensors, self.slots)
                    except Misfit:
                        continue
                    if found.made and (found.score[0] == len(found.made) or not found.has_custom_layout):
                        yield found

    def _is_plausible(self, source: Reading, target: Reading) -> bool:
        if CUSTOM in (source.layer, target.layer) and target.form.kind not in ("norm", "embedding"):
            # Only a built-in layer on the other side says what a handwritten one is.
            is_vouched_for = source.layer.form not in ("", "custom") or target.layer != CUSTOM
            return is_vouched_for and target.form.kind in _WITH_LAYOUT
        is_same_table = self.source.convention.forms is self.target.convention.forms
        return not is_same_table or source.form is target.form or bool(source.layer.form and target.layer.form)

    def _choose(self, candidates: Sequence[Translation]) -> Translation:
        score = max(found.score for found in candidates)
        best = [found for found in candidates if found.score == score]
        path = next(iter(best[0].made)).rpartition(".")[0]
        wanted = [form for pattern, form in self.choices.items() if fnmatchcase(path, pattern)]
        if chosen := next((found for form in wanted for found in best if found.label == form), None):
            return chosen
        if score[0] == score[1]:
            if best[0].has_custom_layout and self._fits_transposed(best[0]):
                self.doubts[path] = [best[0].label, "a handwritten layer with its axes in another order"]
            elif any(not self._agree(best[0], other) for other in best[1:]):
                self.doubts[path] = list(dict.fromkeys(found.label for found in best))
        return best[0]

    def _fits_transposed(self, found: Translation) -> bool:
        stored = {leaf: self.tensors[name] for leaf, name in found.source.names.items()}
        decoded = found.source.form.decode(stored, found.source.layer)
        outputs, inputs, *kernel = next(roles["weight"].shape for roles in decoded.values() if "weight" in roles)
        return inputs > 1 and inputs in (outputs, *kernel)

    def _agree(self, first: Translation, second: Translation) -> bool:
        return all(self._sample(name, first) == self._sample(name, second) for name in first.made | second.made)

    def agrees_with(self, other: "Derivation", name: str) -> bool:
        mine, theirs = self.translations.get(name), other.translations.get(name)
        if mine is not None and theirs is not None and (mine.source, mine.target) == (theirs.source, theirs.target):
            return True
        return self._sample(name, mine) == other._sample(name, theirs)

    def keeps(self, name: str) -> bool:
        """Whether a tensor goes to the slot of its name as it is."""
        return self._sample(name, self.translations.get(name)) == _corner(_probe(name, self.tensors[name].shape))

    def _sample(self, name: str, translation: Translation | None) -> list[float] | None:
        """Where a few of a slot's values come from: enough to tell any two layouts apart, with no data read."""
        if translation is None:
            tensor, sources = self.made.get(name, (None, ()))
            return tensor and _corner(_probe(sources[0], tensor.shape))  # type: ignore[return-value]
        probes = {source: _probe(source, self.tensors[source].shape) for source in translation.source.names.values()}
        made = Translation.of(translation.source, translation.target, probes, self.slots).made
        return _corner(made[name][0]) if name in made else None

    @property
    def fitting(self) -> int:
        return sum(
            name in self.slots and tensor.shape == self.slots[name].shape for name, (tensor, _) in self.made.items()
        )


def _probe(name: str, shape: Shape) -> Tensor:
    """A tensor whose values say its name and their own position."""

    def positions(slices: tuple[slice, ...]) -> np.ndarray:
        indices = np.ix_(*(range(size)[part] for size, part in zip(shape, slices, strict=True)))
        flat = np.ravel_multi_index(indices, shape) if shape else 0
        return np.asarray(flat + crc32(name.encode(errors="replace")) * 1024.0)

    return External(positions, shape, DTYPES["float64"])


def _corner(tensor: Tensor) -> list[float]:
    return tensor[(slice(2),) * tensor.ndim].numpy().ravel().tolist()
