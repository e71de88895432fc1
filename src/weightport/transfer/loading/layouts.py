"""Gives a source the layouts of a model, and never guesses between two that give different weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from weightport.core.errors import LoadError
from weightport.core.names import listing
from weightport.frameworks import Slot, Template
from weightport.frameworks.conventions import CONVENTIONS, Layer, layers
from weightport.frameworks.live import module_framework
from weightport.transfer.loading.derivations import Derivation
from weightport.transfer.loading.origins import convention_of_tree
from weightport.transfer.loading.sides import Side, best_pair
from weightport.transfer.loading.supply import Supply

_GUESSABLE = [name for name in CONVENTIONS if name != "burn"]  # Burn's files always say what they are.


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
        return self.framework or convention_of_tree(self.template)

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
        """Whether a transposed convolution has `transpose_kernel=True` on one side only."""
        both = {"conv_transpose", "conv_transpose_kernel"}
        stored = ((name, layer.form) for name, layer in supply.layers.items() if layer.form in both)
        return any({form, self.layers.get(name, layers.CUSTOM).form} == both for name, form in stored)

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
        leaves = {leaf for name in supply.tensors for leaf in name.split(".")[-2:]}
        possible = [name for name in _GUESSABLE if name != self.convention and _shares_leaves(name, leaves)]
        derived = {name: self._derive(supply, name) for name in possible}
        whole = {name: found for name, found in derived.items() if self._explains(found)}
        most = max([more_than + 1, *(found.fitting for found in whole.values())])
        return {name: found for name, found in whole.items() if found.fitting == most}

    def _explains(self, derivation: Derivation) -> bool:
        passed = derivation.made.keys() - derivation.translations.keys()
        passed_layers = {self.layers[name] for name in passed if name in self.layers}
        return bool(derivation.translations) and passed_layers <= {layers.CUSTOM, layers.RANDOM_STATE}

    def _agreed(self, found: Mapping[str, Derivation], supply: Supply) -> Derivation:
        first, *others = found.values()
        if differing := [name for name in first.made if not all(first.agrees_with(other, name) for other in others)]:
            raise _ambiguous(supply, differing, found)
        return first

    def _refuse_rivals(self, supply: Supply, named: Collection[str]) -> None:
        """The tensors fit as they are. Would they fit as well in another framework's layouts, and be other weights?"""
        ranked = (name for name in named if len(self.template.slots[name].shape) > 2)
        kernels = [name for name in ranked if self.layers.get(name, layers.CUSTOM).form not in ("custom", "linear")]
        for convention in _GUESSABLE if kernels else ():
            if convention != self.convention and (differing := self._read_otherwise(supply, convention, kernels)):
                rival = self._derive(supply, convention)
                if rival.fitting >= len(named) and self._explains(rival) and not _has_telltale_leaves(rival):
                    raise _ambiguous(supply, sorted(differing), [str(self.convention), convention])

    def _read_otherwise(self, supply: Supply, convention: str, kernels: Collection[str]) -> list[str]:
        """The kernels that would be other weights in this convention, if they all fit in it."""
        derivation = self._derive(supply, convention, kernels)
        return [name for name in kernels if derivation.fitting == len(kernels) and not derivation.keeps(name)]


def _has_telltale_leaves(rival: Derivation) -> bool:
    """Whether the source has leaves, such as `num_batches_tracked`, that only the model's own framework writes."""
    own = rival.target.convention.leaf_names - rival.source.convention.leaf_names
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
    return supply.remade(derivation.made, unused=derivation.unused(), dropped=derivation.dropped)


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
