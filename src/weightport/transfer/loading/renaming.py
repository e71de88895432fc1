"""Differences of name that need no recipe: wrappers, files without names, and the spellings of weight norm."""

import re
from collections.abc import Collection, Iterable
from itertools import permutations

from weightport.core.errors import LoadError
from weightport.frameworks import Template, transformers
from weightport.tensors.checkpoint import Checkpoint
from weightport.transfer.loading.supply import Supply

# Each spelling of weight norm: the pattern of its gain, and the names of its gain and direction.
_WEIGHT_NORM = {
    re.compile(r"(.*\.|)([^.]+)_g"): ("{}{}_g", "{}{}_v"),
    re.compile(r"(.*\.|)parametrizations\.([^.]+)\.original0"): (
        "{}parametrizations.{}.original0",
        "{}parametrizations.{}.original1",
    ),
}


def strip(supply: Supply, template: Template, segments: Collection[str]) -> Supply:
    """Match names as if neither side had these segments."""
    if not segments:
        return supply
    slots = _by_stripped_name(template.slots, segments, "the model")
    stripped = _by_stripped_name(supply.tensors, segments, supply.origin)
    return supply.renamed({slots.get(short, short): name for short, name in stripped.items()})


def without_segments(name: str, segments: Collection[str]) -> str:
    return ".".join(segment for segment in name.split(".") if segment not in segments)


def _by_stripped_name(names: Iterable[str], segments: Collection[str], where: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for name in names:
        if (other := found.setdefault(without_segments(name, segments), name)) != name:
            raise LoadError(f"In {where}, {other!r} and {name!r} differ only in what `strip` removes. Use a recipe.")
    return found


def respell(supply: Supply, template: Template) -> Supply:
    """Use another spelling of the model's names, if the source has more of those."""
    found = len(supply.tensors.keys() & template.slots.keys())
    if found == len(supply.tensors):
        return supply
    spellings = [*template.other_names(), transformers.stored_names(template.tree, supply.tensors)]
    best = max(spellings, key=lambda spelling: len(supply.tensors.keys() & spelling.values()))
    return supply.renamed(best) if len(supply.tensors.keys() & best.values()) > found else supply


def name_by_position(supply: Supply, template: Template) -> Supply:
    """Name the leaves that Equinox wrote one after another, in JAX's order, numbers among them."""
    stored = template.slots.keys() | template.numbers().keys()
    names = [name for name in template.jax_order() if name in stored]
    if len(names) != len(supply.tensors):
        raise LoadError(
            f"{supply.origin} has {len(supply.tensors):,} leaves without names, but the model has {len(names):,}. "
            "Give the model that it was saved from; if that had a State, give (model, state)."
        )
    return supply.renamed(dict(zip(names, supply.tensors, strict=True)))


def adapt_weight_norm(supply: Supply, template: Template) -> Supply:
    """Give each gain and direction the model's spelling, or fold them if the model has neither."""
    renames: dict[str, str] = {}
    folds = {}
    for name in (name for name in supply.tensors if name not in template.slots):
        for gain, other in permutations(_WEIGHT_NORM):
            if not (match := gain.fullmatch(name)):
                continue
            pair, other_pair = ([text.format(*match.groups()) for text in _WEIGHT_NORM[key]] for key in (gain, other))
            if other_pair[0] in template.slots:
                renames |= dict(zip(other_pair, pair, strict=True))
            elif _is_weight_norm(supply, *pair):
                folds["".join(match.groups())] = pair
    return _fold(supply.renamed(renames), folds) if folds else supply.renamed(renames)


def _is_weight_norm(supply: Supply, gain: str, direction: str) -> bool:
    if direction not in supply.tensors:
        return False
    sizes, shape = supply.tensors[gain].shape, supply.tensors[direction].shape
    is_one_axis = len(sizes) == len(shape) > 1 and sum(size != 1 for size in sizes) <= 1
    return not sizes or (is_one_axis and all(size in (1, full) for size, full in zip(sizes, shape, strict=True)))


def _fold(supply: Supply, folds: dict[str, list[str]]) -> Supply:
    from weightport.recipes import Recipe
    from weightport.recipes.patterns import escape

    rules = [
        {"from": list(map(escape, pair)), "to": escape(name), "ops": ["weight_norm"]} for name, pair in folds.items()
    ]
    pairs = Checkpoint({name: supply.tensors[name] for pair in folds.values() for name in pair}, origin=supply.origin)
    folded = Recipe.from_data({"rules": rules}, name="weight norm").plan(pairs).checkpoint
    return supply.changed({name: (folded[name], pair) for name, pair in folds.items()})
