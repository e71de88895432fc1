"""`weightport.infer`."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

from weightport.core.arguments import require_type
from weightport.core.collection import collector_paused
from weightport.core.errors import WeightportError
from weightport.inference.hints import Hints
from weightport.inference.layers.cells import layers_of
from weightport.inference.layers.layer import Layer, Part
from weightport.inference.layers.side import Side
from weightport.inference.layers.stacks import unstacked
from weightport.inference.matches.findings import Finding
from weightport.inference.matches.match import Match
from weightport.inference.with_runs.folded_norms import with_norms_folded
from weightport.inference.with_runs.guesser import Guesser
from weightport.inference.with_runs.moves import HeadSizes
from weightport.inference.with_runs.probes import probes_of
from weightport.inference.with_runs.runner import Runner
from weightport.inference.with_runs.search import Search
from weightport.inference.with_runs.source_names import source_names
from weightport.inference.with_runs.trials import Trials
from weightport.inference.with_runs.usage import Usage
from weightport.inference.with_runs.verifier import Verifier
from weightport.inference.without_runs import pairing
from weightport.inference.without_runs.doubts import Doubts
from weightport.inference.writing.writer import Writer
from weightport.recipes import Recipe, RecipeLike
from weightport.sources.open import OpenOptions, borrow
from weightport.tensors.checkpoint import Checkpoint
from weightport.tracing import Trace

Run = Callable[[Any], Any]


class InferenceError(WeightportError, ValueError):
    """The arguments give inference nothing to work with."""


def infer(
    source: Any,
    into: Any,
    *,
    reference: Trace | str | os.PathLike[str] | None = None,
    run: Run | None = None,
    hints: RecipeLike | None = None,
    **options: Unpack[OpenOptions],
) -> Recipe:
    """Work out the recipe that turns `source` into the weights of `into`, which is left as it is.

    `reference` is a trace of the source's model, and `run` calls `into` on the same input. With both, rules are
    verified by activations. Without, `into` may be a checkpoint too, and what headers cannot settle is marked as
    guessed. `hints` are rules to take as given.

    >>> import numpy as np
    >>> print(infer({"fc.weight": np.ones((2, 3))}, {"dense.kernel": np.ones((3, 2))}).rules[0])
    inferred, rule 1: fc.weight -> dense.kernel (transpose)
    """
    return inference(source, into, reference, run, hints, options).recipe


@dataclass(frozen=True)
class Inference:
    recipe: Recipe
    model: Any = None
    """With runs, the private copy of the target, which holds the best weights that were found."""
    trace: Trace | None = None
    """The whole run that it made with those, without their values."""


def inference(
    source: Any, into: Any, reference: Any, run: Run | None, hints: RecipeLike | None, options: OpenOptions
) -> Inference:
    _check_arguments(into, reference, run)
    with ExitStack() as files:
        sides = _side(source, files, options), _side(into, files, {})
        given = Hints.bind(hints, sides[0].tensors, sides[1].tensors)
        if run is None:
            return Inference(_without_runs(*sides, given))
        trace = reference if isinstance(reference, Trace) else Trace.open(reference)
        return _with_runs(*sides, given, trace, Runner(into, run, sides[0].tensors, given.tensors))


def _check_arguments(into: Any, reference: Any, run: Run | None) -> None:
    if (reference is None) != (run is None):
        raise InferenceError("Give both `reference` (a trace of the source's model) and `run`, or neither.")
    expected = "a trace from `wp.trace(model, run)`, or the path of one"
    require_type(reference, Trace | str | os.PathLike | None, "reference", expected, InferenceError)
    if run is not None and _is_stored(into):
        raise InferenceError("With `run`, `into` must be a live model or its parameters, not a checkpoint.")


def _is_stored(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Checkpoint)


def _side(source: Any, files: ExitStack, options: OpenOptions) -> Side:
    checkpoint = files.enter_context(borrow(source, **options))
    side = Side.of_file(checkpoint) if _is_stored(source) else Side.of_model(source, checkpoint)
    if len(side.tensors) == len(side.random_state):
        raise InferenceError(
            f"{side.tensors.origin} holds no tensors. If it is a model that builds lazily, call it once."
        )
    return side


def _parts(source: Side, target: Side, hints: Hints) -> tuple[list[Part], list[Part]]:
    """What is left to match. A tie in the target is filled through its first name."""
    settled = {target.ties.get(name, name) for name in hints.targets}
    return source.parts(without=hints.sources), target.parts(without=settled.union(target.ties))


def _layers(ours: Sequence[Part], theirs: Sequence[Part]) -> tuple[list[Layer], list[Layer]]:
    return layers_of(unstacked(ours, theirs), unstacked(theirs, ours))


@collector_paused()
def _without_runs(source: Side, target: Side, hints: Hints) -> Recipe:
    ours, theirs = _parts(source, target, hints)
    sources, targets = _layers(ours, theirs)
    sources, targets = source.described(sources), target.described(targets)
    findings = Doubts(pairing.choose(sources, targets), sources, source, target).findings()
    is_incomplete = any(not finding.match.sources for finding in findings)
    contested = source.tensors.keys() if is_incomplete else _contested(findings)
    comment = "Inferred from names and shapes, with no run. Check the rules that are marked as guessed."
    return Writer(source, target, hints, contested).recipe(findings, comment)


def _with_runs(source: Side, target: Side, hints: Hints, reference: Trace, runner: Runner) -> Inference:
    survey = runner.run((), None)  # It shows what is called when, and with which weights.
    names = source_names(reference, source.weights)
    own_names = {name: target.ties.get(name, name) for name in target.tensors}
    usages = Usage(reference, names, runner.source_values), Usage(survey, own_names, runner.own_values)
    ours, theirs = (usage.sliced(parts) for usage, parts in zip(usages, _parts(source, target, hints), strict=True))
    sources, targets = _layers(ours, theirs)
    targets = usages[1].target_layers(targets)
    sources = with_norms_folded(usages[0].source_layers(sources), targets)

    guesser = Guesser(sources, targets, _by_names(sources, targets))
    trials = Trials(runner, guesser, probes_of(survey, targets), reference, HeadSizes.seen_in(reference, survey))
    best = Search(trials).solve()
    findings = Verifier(trials, best).findings()
    writer = Writer(source, target, hints, _contested(findings), idle=source.tensors.keys() - names.values())
    recipe = writer.recipe(findings, "Inferred by running both models.")
    return Inference(recipe, runner.load(best.guess.matches), best.trial)


def _by_names(sources: Sequence[Layer], targets: Sequence[Layer]) -> dict[Layer, Match]:
    if not any(layer.is_loose or layer.main.weight.index for layer in targets):
        return {}
    return {layer: choice.match for choice in pairing.choose(sources, targets) for layer in choice.match.targets}


def _contested(findings: Sequence[Finding]) -> set[str]:
    """The source tensors that the alternatives to some guess would use."""
    sources = (source for finding in findings for match in finding.alternatives for source in match.sources)
    return {part.weight.name for source in sources for part in source.parts.values()}
