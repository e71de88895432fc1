"""The two sides of a load, as layers found by path."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from weightport.frameworks.conventions import CONVENTIONS, Convention, Form, Layer
from weightport.frameworks.conventions.layers import CUSTOM, UNKNOWN

Key = tuple[str, ...]

_SEPARATOR = re.compile(r"[./]|_(?=\d+(?:[./]|$))")
# Haiku's constructors, what holds a recurrent cell, and Equinox's initial state.
_WRAPPERS = ("~", "cell", "forward_layer", "forward_rnn", "init")
_LISTS = ("layers", "cells")
_SYNONYMS = {"backward_layer": "backward", "backward_rnn": "backward"}
_TORCH_RECURRENT = re.compile(r"(?P<path>.*\.|)(?P<leaf>(weight|bias)_[ih]h)_l(?P<layer>\d+)(?P<reverse>_reverse)?")
_LEAF_DEPTHS = (2, 1)


def layer_key(name: str, convention: Convention) -> Key:
    """A name without what frameworks add: `params.blocks_0.fc`, `blocks.layers.0.fc` and `blocks.0.fc` are one."""
    segments = _SEPARATOR.split(name)
    if segments[0] in convention.collections and len(segments) > 1:
        del segments[0]
    if segments[-1] == "value" and len(segments) > 1:  # How NNX variables appear in Orbax.
        del segments[-1]
    return tuple(
        _SYNONYMS.get(segment, segment)
        for segment, following in zip(segments, [*segments[1:], ""], strict=True)
        if segment not in _WRAPPERS and not (segment in _LISTS and following.isdecimal())
    )


@dataclass(frozen=True)
class Side:
    convention: Convention
    names: Mapping[Key, str]
    layers: Mapping[str, Layer]

    @classmethod
    def spellings(
        cls,
        convention: str,
        names: Collection[str],
        layers: Mapping[str, Layer],
        others: Sequence[Mapping[str, str]] = (),
    ) -> list["Side"]:
        """A side for each way to read its names."""
        table = CONVENTIONS[convention]
        spellings = [{}, *others]
        if convention == "torch" and (separate := _as_separate_layers(names)):
            spellings.append(separate)
        options = [{name: layer_key(spelling.get(name, name), table) for name in names} for spelling in spellings]
        # Haiku begins each path with the name of the outermost module, which others do not have.
        if convention == "haiku" and len({key[0] for key in options[0].values()}) == 1:
            options.append({name: key[1:] for name, key in options[0].items()})
        return [cls(table, _unique(keys), layers) for keys in options]

    @cached_property
    def paths(self) -> set[Key]:
        return {key[:-depth] for key in self.names for depth in _LEAF_DEPTHS if len(key) >= depth}

    @cached_property
    def leaves(self) -> dict[Key, dict[str, str]]:
        """Where the leaf names suggest a layer, outer ones first: the tensors' names by leaf."""
        found: dict[Key, dict[str, str]] = {}
        for key, name in self.names.items():
            for depth in _LEAF_DEPTHS:
                if len(key) >= depth and (leaf := ".".join(key[-depth:])) in self.convention.leaf_names:
                    found.setdefault(key[:-depth], {})[leaf] = name
        return dict(sorted(found.items(), key=lambda item: len(item[0])))

    def readings(self, path: Key) -> Iterator["Reading"]:
        """Each form of which the layer at `path` has some leaves, and that its type does not rule out."""
        leaves = self.leaves.get(path, {})
        for form in self.convention.forms:
            if names := {leaf: name for leaf, name in leaves.items() if leaf in form.leaf_names}:
                layer = next((self.layers[name] for name in names.values() if name in self.layers), UNKNOWN)
                is_made_of_linears = layer.form == "linear" and any("." in leaf for leaf in names)
                if layer in (UNKNOWN, CUSTOM) or layer.form == form.name or is_made_of_linears:
                    yield Reading(form, names, layer)

    def moved(self, reading: "Reading", path: Key) -> "Reading":
        """The same reading of another layer, which has the same leaves."""
        leaves = self.leaves[path]
        return Reading(reading.form, {leaf: leaves[leaf] for leaf in reading.names}, reading.layer)


@dataclass(frozen=True)
class Reading:
    """A layer's tensors, taken as the leaves of one form."""

    form: Form
    names: Mapping[str, str]
    layer: Layer


def _as_separate_layers(names: Collection[str]) -> dict[str, str]:
    """Torch keeps all layers and directions of an RNN in one module, and others each in its own."""
    matches = [match for name in names if "h_l" in name and (match := _TORCH_RECURRENT.fullmatch(name))]
    stacks = {match["path"] for match in matches if match["layer"] != "0"}
    spelling = {}
    for match in matches:
        layer = f"{match['layer']}." if match["path"] in stacks else ""
        direction = "backward." if match["reverse"] else ""
        spelling[match[0]] = f"{match['path']}{layer}{direction}{match['leaf']}_l0"
    return spelling


def _unique(keys: Mapping[str, Key]) -> dict[Key, str]:
    counts = Counter(keys.values())
    return {key: name for name, key in keys.items() if counts[key] == 1}


def best_pair(sources: Sequence[Side], targets: Sequence[Side]) -> tuple[Side, Side]:
    """The spellings in which the two sides have the most paths in common."""

    def likeness(pair: tuple[Side, Side]) -> tuple[int, int]:
        ours, theirs = (side.paths for side in pair)
        return len(ours & theirs), -len(ours ^ theirs)

    pairs = list(product(sources, targets))
    return pairs[0] if len(pairs) == 1 else max(pairs, key=likeness)
