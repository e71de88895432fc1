"""The steps that `convert`, `load` and `diff` share: subtree, recipe, dtype."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from weightport.core.errors import RecipeError
from weightport.tensors.casts import Overflow, cast_weights
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.report import Report

if TYPE_CHECKING:
    from weightport.recipes import Plan


@dataclass(frozen=True)
class Conversion:
    """An output before any of it is read or written."""

    checkpoint: Checkpoint
    report: Report
    plan: "Plan | None"


def prepare(
    source: Checkpoint,
    *,
    recipe: Any = None,
    params: Mapping[str, Any] | None = None,
    config: Any = None,
    subtree: str = "",
    inverse: bool = False,
    dtype: Any = None,
    overflow: Overflow = "error",
    allow_unused: Iterable[str] = (),
) -> Conversion:
    """Work out a conversion from headers alone."""
    checkpoint, plan = source.subtree("" if subtree is None else subtree), None
    if recipe is not None:
        from weightport.recipes import as_recipe

        chosen = as_recipe(recipe).inverse() if inverse else as_recipe(recipe)
        plan = chosen.plan(checkpoint, params=params, config=config, overflow=overflow, allow_unused=allow_unused)
        checkpoint, report = plan.checkpoint, replace(plan.report, lossy=list(plan.lossy))
    elif inverse or params or config is not None:
        raise RecipeError("`inverse`, params and a config need a recipe. Name one with recipe= (--recipe).")
    else:
        report = Report(loaded=list(checkpoint), nbytes=checkpoint.nbytes)
    if dtype is not None and (casts := cast_weights(checkpoint, dtype, overflow)):
        checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, **casts})
        report = replace(report, cast=list(dict.fromkeys([*report.cast, *casts])), nbytes=checkpoint.nbytes)
    return Conversion(checkpoint, report, plan)
