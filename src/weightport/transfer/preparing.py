"""The steps that `convert`, `load` and `diff` share: subtree, recipe, dtype."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from weightport.core.arguments import require_type
from weightport.core.errors import FormatError, RecipeError
from weightport.tensors import records
from weightport.tensors.casts import Overflow, cast_weights
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.report import Report
from weightport.tensors.tensor import Tensor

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
    require_type(inverse, int, "`inverse`", "True or False", RecipeError)
    _require_tensors(source)
    checkpoint, plan = source.subtree("" if subtree is None else subtree), None
    if recipe is not None:
        from weightport.recipes import as_recipe

        chosen = as_recipe(recipe).inverse() if inverse else as_recipe(recipe)
        plan = chosen.plan(checkpoint, params=params, config=config, overflow=overflow, allow_unused=allow_unused)
        checkpoint, report = _result_of(plan, checkpoint), replace(plan.report, lossy=list(plan.lossy))
    elif inverse or params or config is not None:
        raise RecipeError("`inverse`, params and a config need a recipe. Name one with recipe= (--recipe).")
    else:
        report = Report(loaded=list(checkpoint), nbytes=checkpoint.nbytes)
    if dtype is not None and (casts := cast_weights(checkpoint, dtype, overflow)):
        checkpoint = replace(checkpoint, tensors={**checkpoint.tensors, **casts})
        report = replace(report, cast=list(dict.fromkeys([*report.cast, *casts])), nbytes=checkpoint.nbytes)
    return Conversion(checkpoint, report, plan)


def _require_tensors(source: Checkpoint) -> None:
    if not all(issubclass(kind, Tensor) for kind in set(map(type, source.values()))):
        for name, value in source.items():
            require_type(
                value, Tensor, f"In a Checkpoint, {name!r}", "a Tensor, as `open` makes of arrays", FormatError
            )


def _result_of(plan: "Plan", source: Checkpoint) -> Checkpoint:
    """The plan's checkpoint, in which a weight that was only renamed keeps the record of its layer."""
    result = plan.checkpoint
    if records.LAYERS_KEY not in result.metadata:
        return result
    renamed = defaultdict(list)
    reused = set()
    for name, sources in plan.sources.items():
        if name in result and sources != (name,):
            if len(sources) == 1 and result[name] is source.get(sources[0]):
                renamed[sources[0]].append(name)
            if name in source:
                reused.add(name)

    def new_names(old: str) -> list[str]:
        # The entry of a weight that was changed stays under its old name, which the inverse brings back.
        stays = old not in reused and (old in result or old not in renamed)
        return [old] * stays + renamed.get(old, [])

    return replace(result, metadata=records.with_layers_renamed(result.metadata, new_names))
