"""`weightport.port`: trace, infer, load and compare in one call."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Unpack

from weightport import frameworks
from weightport.comparison import Comparison, compare
from weightport.core.arguments import require_type
from weightport.core.errors import WeightportError
from weightport.inference.infer import Inference, InferenceError, Run, inference
from weightport.inference.layers.side import Side
from weightport.recipes import Recipe, RecipeLike
from weightport.sources.open import OpenOptions
from weightport.tracing import Trace, trace
from weightport.transfer.diff import diff
from weightport.transfer.load import load

_MOST_LISTED = 8


@dataclass(frozen=True, repr=False)
class Port:
    """A loaded model, the recipe that loaded it, and how its run compares with the reference's."""

    model: Any
    recipe: Recipe
    comparison: Comparison

    @property
    def ok(self) -> bool:
        return self.comparison.ok and not self.recipe.guessed

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        guessed = self.recipe.guessed
        lines = [str(self.comparison)]
        if guessed and self.comparison.ok:
            lines.append("The outputs agree, but this run cannot confirm these rules:")
            lines += [f"  {rule}" for rule in guessed[:_MOST_LISTED]]
            lines.append("Run on an input that exercises them, or give them as `hints`.")
        elif guessed:
            lines.append(f"{len(guessed)} of the recipe's {len(self.recipe.rules)} rules could not be confirmed.")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Port: {'ok' if self.ok else 'not ok'}, {len(self.recipe.rules)} rules>"


class PortError(WeightportError):
    """The port could not be proved right. `result` has the best recipe, and a copy of the model loaded by it."""

    def __init__(self, result: Port) -> None:
        super().__init__(result)
        self.result = result


def port(
    reference: Any,
    into: Any,
    *,
    run_reference: Run,
    run: Run,
    source: Any = None,
    hints: RecipeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Port:
    """Give `into` the weights of the model `reference`, and prove that it then computes the same.

    The two runs call their models on the same input. The recipe is for the names in `source`, such as the hub file
    that the reference was loaded from, or else for the reference's own. A mutable model is filled in place, but only
    once the port is proved; otherwise this raises a `PortError`.
    """
    for name, function in {"run_reference": run_reference, "run": run}.items():
        require_type(function, Callable, name, "a function such as `lambda model: model(x)`", InferenceError)
    weights = reference if source is None else source
    expected = trace(reference, run_reference, products=True)
    found = inference(weights, into, expected, run, hints, options)
    loaded, _ = load(weights, into=frameworks.copy(into), recipe=found.recipe.accept(), **options)
    result = Port(loaded, found.recipe, compare(expected, _trace_of(loaded, run, found)))
    if not result.ok:
        raise PortError(result)
    return replace(result, model=load(weights, into=into, recipe=found.recipe, **options)[0])


def _trace_of(model: Any, run: Run, found: Inference) -> Trace:
    """The search's last run stands for this model's if the recipe has given it the same weights, bit for bit."""
    weights, tried = (Side.of_model(one, frameworks.checkpoint(one)).weights for one in (model, found.model))
    if found.trace and diff(weights, tried).ok:
        return replace(found.trace, weights=weights)
    return trace(model, run, products=True)
