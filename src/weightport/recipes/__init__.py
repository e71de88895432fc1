"""Recipes: plain data that says how one set of names and layouts becomes another. See docs/recipes.md."""

from weightport.recipes.ops import Op
from weightport.recipes.planning.plan import Plan
from weightport.recipes.recipe import Recipe, RecipeLike, apply_ops, as_recipe

__all__ = ["Op", "Plan", "Recipe", "RecipeLike", "apply_ops", "as_recipe"]
