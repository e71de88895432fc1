"""Recipes for files that number their tensors instead of naming them."""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from weightport.core import trees
from weightport.core.errors import RecipeError
from weightport.recipes.patterns import escape


def rules_by_position(template: Any, prefix: str) -> list[dict[str, Any]]:
    """Rules that give `prefix` + 0, 1, ... the names of a tree's leaves, and expect their shapes."""
    leaves = trees.flatten(template, _children_as_in_jax, "the template")
    shapes = {name: _shape(name, leaf) for name, (_, leaf) in leaves.items() if not _is_empty(leaf)}
    rules: list[dict[str, Any]] = [
        {"from": escape(f"{prefix}{position}"), "to": escape(name), "expect": {"shape": shape}}
        for position, (name, shape) in enumerate(shapes.items())
    ]
    return [*rules, {"from": escape(prefix) + "{leaf:d}", "expect": f"leaf < {len(rules)}", "optional": True}]


def _children_as_in_jax(node: Any) -> Iterable[tuple[Hashable, Any]] | None:
    if isinstance(node, Mapping) and not isinstance(node, OrderedDict):
        return [(key, node[key]) for key in sorted(node)]
    return trees.plain_children(node)


def _is_empty(leaf: Any) -> bool:
    return leaf is None or trees.plain_children(leaf) is not None


def _shape(name: str, leaf: Any) -> list[int]:
    if not hasattr(leaf, "shape") and not isinstance(leaf, int | float | complex):
        raise RecipeError(
            f"The template has a {type(leaf).__name__} at {name!r}. Positions are known only in dicts, lists and "
            "tuples (named ones too) of arrays and numbers."
        )
    return list(getattr(leaf, "shape", ()))
