"""Decides which convention a source follows, and never guesses between two that give different weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from weightport.core.errors import LoadError
from weightport.core.names import listing
from weightport.frameworks import Slot, Template
from weightport.frameworks.conventions import CONVENTIONS, Layer, layers
from weightport.frameworks.live import module_framework
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.transfer.loading.derivations import Derivation
from weightport.transfer.loading.sides import Side, best_pair, loose
from weightport.transfer.loading.supply import Supply

_RECORD_KEY = "weightport.recipe"  # Importing it from `recipes` would load all of that package.
_BY_FORMAT_NOTE = {"pt": "torch", "mlx": "mlx"}
_GUESSABLE = [name for name in CONVENTIONS if name != "burn"]  # Burn's files always say what they are.
_FORM_NAMES = sorted({form.name for convention in CONVENTIONS.values() for form in convention.forms})


def has_been_converted(checkpoint: Checkpoint) -> bool:
    return _RECORD_KEY in checkpoint.metadata


def stated_convention(checkpoint: Checkpoint) -> str | None:
    """What a source says about itself, in our metadata, in that of others, or by its format."""
    implied = _BY_FORMAT_NOTE.get(checkpoint.metadata.get("format", ""))
    if checkpoint.format.startswith("torch") and not has_been_converted(checkpoint):
        implied = "torch"
    stated = checkpoint.metadata.get(CONVENTION_KEY, implied)
    return stated if stated in CONVENTIONS else None


def check_options(convention: str | None, choices: Mapping[str, str]) -> None:
    if convention is not None and convention not in CONVENTIONS:
        raise LoadError(f"There is no convention {convention!r}. Choose from: {', '.join(CONVENTIONS)}.")
    if unknown := [form for form in choices.values() if form not in _FORM_NAMES]:
        raise LoadError(
            f"`layers` names {unknown[0]!r}, which is no layer type. Choose from: {', '.join(_FORM_NAMES)}."
        )


@dataclass(frozen=True)
class Target:
    """A model, as the place to which layers are carried."""

    template: Template
    choices: Mapping[str, str]

    @cached_property
    def framework(self) -> str | None:
        return module_framework(self.template)

    @cached_property
    def convention(self) -> str | None:
        """A tree of arrays shows its convention only by the names of its leaves."""
        if self.framework is not None or any(slot.node.owner for slot in self.template.slots.values()):
            return self.framework
        leaves = {name.rpartition(".")[2] for name in self.template.slots}
        is_shallow = all(len(slot.path) in (2, 3) for slot in self.template.slots.values())
        has_state = isinstance(self.template.tree, tuple) and "scale" in leaves
        if is_shallow and (has_state or leaves & {"w", "embeddings", "offset"}) and "kernel" not in leaves:
            return "haiku"
        return "linen" if leaves & {"kernel", "embedding", "scale"} else None

    @cached_property
    def layers(self) -> Mapping[str, Layer]:
        return layers.of_model(self.template, self.framework) if self.framework else {}

    def adapt(self, supply: Supply, convention: str | None) -> Supply:
        """The supply in this model's names and layouts."""
        if self.convention is None:
            return supply
        if convention is None:
            return self._adapt_unknown(supply)
        if convention == self.convention and not self._has_other_forms(supply):
            return supply
        derivation = self._derive(supply, convention)
        if derivation.fitting < self._fitting(supply):
            advice = f"The source was taken to have the layouts of {convention}. If it has the model's own, give"
            supply = replace(supply, advice=f"{advice} {_option([self.convention])}.")
        return _apply(derivation, supply)

    def _has_other_forms(self, supply: Supply) -> bool:
        forms = ((layer.form, self.layers[name].form) for name, layer in supply.layers.items() if name in self.layers)
        return any(set(pair) == {"conv_transpose", "conv_transpose_kernel"} for pair in forms)

    def _fitting(self, supply: Supply) -> int:
        slots = self.template.slots
        return sum(name in slots and slots[name].shape == tensor.shape for name, tensor in supply.tensors.items())

    def _derive(self, supply: Supply, convention: str, only: Collection[str] | None = None) -> Derivation:
        assert self.convention is not None
        slots: Mapping[str, Slot] = self.template.slots
        tensors = supply.tensors if only is None else {name: supply.tensors[name] for name in only}
        sources = Side.spellings(convention, tensors, supply.layers)
        targets = Side.spellings(self.convention, only or slots, self.layers, self.template.other_names())
        return Derivation(*best_pair(sources, targets), tensors, slots, self.choices)

    def _adapt_unknown(self, supply: Supply) -> Supply:
        named = supply.tensors.keys() & self.template.slots.keys()
        fitting = self._fitting(supply)
        if fitting < len(supply.tensors) and fitting < len(self.template.slots):
            found = self._best_guesses(supply, more_than=fitting)
            if found and max(derivation.fitting for derivation in found.values()) > len(named):
                return _apply(self._agreed(found, supply), supply)
            if found:  # Sizes alone are no evidence.
                advice = f"The shapes would fit if the source has the layouts of {_either(found)}."
                return replace(supply, advice=f"{advice} If so, say so with {_option(found)}.")
        if fitting == len(named):
            self._refuse_rivals(supply, named)
        return supply

    def _best_guesses(self, supply: Supply, more_than: int) -> dict[str, Derivation]:
        """The conventions that account for every built-in layer, and fill the most slots."""
        leaves = {".".join(loose(name, CONVENTIONS["torch"])[-1:]) for name in supply.tensors}
        possible = [name for name in _GUESSABLE if name != self.convention and _shares_leaves(name, leaves)]
        derived = {name: self._derive(supply, name) for name in possible}
        whole = {name: found for name, found in derived.items() if self._explains(found)}
        most = max([more_than + 1, *(found.fitting for found in whole.values())])
        return {name: found for name, found in whole.items() if found.fitting == most}

    def _explains(self, derivation: Derivation) -> bool:
        passed = derivation.made.keys() - derivation.translations.keys()
        is_builtin = (
            self.layers.get(name, layers.CUSTOM) not in (layers.CUSTOM, layers.RANDOM_STATE) for name in passed
        )
        return bool(derivation.translations) and not any(is_builtin)

    def _agreed(self, found: Mapping[str, Derivation], supply: Supply) -> Derivation:
        first, *others = found.values()
        if differing := [name for name in first.made if not all(first.agrees_with(other, name) for other in others)]:
            raise _ambiguous(supply, differing, found)
        return first

    def _refuse_rivals(self, supply: Supply, named: Collection[str]) -> None:
        """The tensors fit as they are. Would they fit as well in another framework's layouts, and be other weights?"""
        kernels = [name for name in named if "conv" in self.layers.get(name, layers.CUSTOM).form]
        for convention in _GUESSABLE if kernels else ():
            if convention == self.convention or (few := self._derive(supply, convention, kernels)).fitting < len(
                kernels
            ):
                continue
            if differing := [name for name in kernels if not few.keeps(name)]:
                rival = self._derive(supply, convention)
                if (
                    rival.fitting >= len(named)
                    and self._explains(rival)
                    and not _passes_on_counters(rival, self.convention)
                ):
                    raise _ambiguous(supply, sorted(differing), [str(self.convention), convention])


def _passes_on_counters(rival: Derivation, convention: str | None) -> bool:
    """Whether the source has leaves, such as `num_batches_tracked`, that only the model's own framework writes."""
    own = CONVENTIONS[str(convention)].leaf_names - rival.source.convention.leaf_names
    return any(name.rpartition(".")[2] in own for name in rival.tensors)


def _shares_leaves(convention: str, leaves: Collection[str]) -> bool:
    return any(name.rpartition(".")[2] in leaves for name in CONVENTIONS[convention].leaf_names)


def _apply(derivation: Derivation, supply: Supply) -> Supply:
    if derivation.doubts:
        path, ways = next(iter(derivation.doubts.items()))
        raise LoadError(
            f"The layout of these layers from {supply.origin} is ambiguous:\n{listing(derivation.doubts)}\n"
            f"{path!r} fits as {_either(ways)}, with different weights. Say which it is with "
            f"layers={{{path!r}: {ways[0]!r}}} (the key may be a pattern such as '*'), or give a recipe."
        )
    return supply.remade(derivation.made, unused=derivation.unused(), dropped=derivation.dropped())


def _ambiguous(supply: Supply, names: Collection[str], conventions: Collection[str]) -> LoadError:
    return LoadError(
        f"The layout of {supply.origin} is ambiguous: nothing in it says which framework it is for, and these tensors "
        f"fit the model in the layouts of {_either(conventions)}, with different weights:\n{listing(names)}\n"
        f"Say which it is with {_option(conventions)}."
    )


def _either(names: Collection[str]) -> str:
    return " or ".join(names)


def _option(conventions: Collection[str]) -> str:
    return _either([f'convention="{name}"' for name in conventions])
