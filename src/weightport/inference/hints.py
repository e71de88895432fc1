"""Hints are ordinary rules. What they take and make is settled, and inference does the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightport.core.errors import RecipeError
from weightport.core.names import closest
from weightport.recipes import Recipe, RecipeLike, as_recipe
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.tensor import Tensor


@dataclass(frozen=True)
class Hints:
    rules: Sequence[Mapping[str, Any]] = ()
    head: Mapping[str, Any] = field(default_factory=dict)
    """The other keys of the recipe that the rules came in."""
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    """What the rules make."""
    sources: frozenset[str] = frozenset()
    """The source tensors that they take or drop."""
    targets: frozenset[str] = frozenset()
    """The target tensors that they make or leave."""

    @classmethod
    def bind(cls, given: RecipeLike | None, source: Checkpoint, target: Checkpoint) -> Hints:
        """`given` may also be one rule or a list of rules. Rules that are marked as guesses are no hints."""
        if given is None or (isinstance(given, list | tuple) and not given):
            return cls()
        recipe = as_recipe(_as_document(given))
        head = {key: value for key, value in recipe.data.items() if key not in ("rules", "otherwise", "comment")}
        written = recipe.data.get("rules", ())
        rules = [
            {**data, "guessed": False} for data, rule in zip(written, recipe.rules, strict=True) if not rule.guessed
        ]
        plan = Recipe.from_data({**head, "rules": rules}, "hints").plan(source, allow_unused="*")
        for name, tensor in plan.checkpoint.items():
            _check(name, tensor, target)
        targets = frozenset(name for name in target if name in plan.checkpoint or plan.leaves(name))
        return cls(rules, head, dict(plan.checkpoint), frozenset(source).difference(plan.report.unused), targets)


def _as_document(given: RecipeLike) -> RecipeLike:
    if isinstance(given, Mapping) and "rules" not in given:
        return {"rules": [given]}
    is_rule_list = isinstance(given, list | tuple) and all(
        isinstance(item, Mapping) and "rules" not in item for item in given
    )
    return {"rules": list(given)} if is_rule_list and isinstance(given, list | tuple) else given


def _check(name: str, tensor: Tensor, target: Checkpoint) -> None:
    if name not in target:
        near = closest(name, target)
        raise RecipeError(
            f"A hint makes {name!r}, which {target.origin} does not have."
            + (f" Did you mean {near!r}?" if near else "")
        )
    if tensor.shape != target[name].shape:
        raise RecipeError(
            f"A hint gives {name!r} the shape {list(tensor.shape)}, but {target.origin} has "
            f"{list(target[name].shape)}. Correct the hint's ops."
        )
