"""Checks that a source lacks nothing which its other tensors imply."""

from weightport.core.errors import RecipeError
from weightport.recipes.context import Context
from weightport.recipes.messages import citing
from weightport.recipes.params import Params
from weightport.recipes.planning.matching import BoundRule

Matches = list[tuple[BoundRule, list[Context]]]


def check_uniform(matches: Matches, capture: str) -> None:
    """Whatever a rule takes from one layer, it must find in all, and in the same shape."""
    users = [match for match in matches if match[0].rule.target and capture in match[0].rule.source.captures]
    indices = {context(capture) for _, contexts in users for context in contexts}
    layers = 1 + max((index for index in indices if isinstance(index, int)), default=-1)
    for bound, contexts in users:
        with citing(bound.rule.where):
            _check_layers(bound, contexts, capture, layers)


def _check_layers(bound: BoundRule, contexts: list[Context], capture: str, layers: int) -> None:
    found: dict[tuple[tuple[str, object], ...], dict[object, Context]] = {}
    for context in contexts:
        others = tuple(item for item in context.captures.items() if item[0] != capture)
        by_layer = found.setdefault(others, {})
        by_layer[context(capture)] = context
        _check_alike(next(iter(by_layer.values())), context)
    for others, by_layer in found.items():
        if (gap := next((index for index in range(layers) if index not in by_layer), None)) is not None:
            (name,) = bound.templates(bound.rule.source)[0][0].render([{**dict(others), capture: gap}])
            raise RecipeError(f"{name!r} is missing, although other layers have such a tensor.")


def _check_alike(first: Context, other: Context) -> None:
    for position, (wanted, found) in enumerate(zip(first.tensors, other.tensors, strict=True)):
        if found.shape != wanted.shape:
            raise RecipeError(
                f"{other.sources[position][0]!r} is {list(found.shape)} but {first.sources[position][0]!r} is "
                f"{list(wanted.shape)}, and the layers should be alike."
            )


def check_lists(matches: Matches, params: Params) -> None:
    """A member of a list param that no name has would shift the positions of those after it."""
    found: dict[str, set[int]] = {}
    for bound, contexts in matches:
        for param, capture in bound.rule.source.lists:
            found.setdefault(param, set()).update(context.captures[capture] for context in contexts)
    for param, positions in found.items():
        for position, member in enumerate(members := params(param)):
            if position not in positions:
                fault = "twice" if members.count(member) > 1 else "but the source has no tensor for it"
                raise RecipeError(f"the param {param!r} lists {member!r} {fault}.")
