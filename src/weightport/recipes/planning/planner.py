"""Making a plan: each stage of a chain in turn, and then the checkpoint and the report."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import translate
from functools import partial
from itertools import chain
from typing import Any

from weightport.core import trees
from weightport.core.collection import collector_paused
from weightport.core.errors import RecipeError
from weightport.recipes.messages import choices
from weightport.recipes.ops.fresh import Extra
from weightport.recipes.params import Config, Params, Settings
from weightport.recipes.planning.applying import Application, Made
from weightport.recipes.planning.directions import Forward, Recorded, Unrecorded
from weightport.recipes.planning.paths import inherited_paths, paths_with_lists
from weightport.recipes.planning.plan import Plan, ancestors, lineage
from weightport.recipes.record import Step, Undo, encode_steps, read_steps
from weightport.recipes.stages import Stage
from weightport.recipes.templates import Template
from weightport.tensors.casts import Overflow
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.records import RECIPE_KEY
from weightport.tensors.report import Report
from weightport.tensors.tensor import Tensor

_KEEP = "keep"
_LAYOUT_KEYS = (CONVENTION_KEY, "format")  # What these say of a source is not true of what a recipe makes of it.


class Planner:
    """A source on its way through a chain."""

    def __init__(
        self,
        source: Checkpoint,
        given: Mapping[str, Any],
        config: Config,
        overflow: Overflow,
        allow_unused: Sequence[str],
    ) -> None:
        self._source, self._given, self._overflow = source, given, overflow
        self._settings = Settings(source, config)
        self._may_leave = re.compile("|".join(map(translate, allow_unused)) or "(?!)").match
        self._tensors: Mapping[str, Tensor] = {**source.tensors, **{k: Extra(v) for k, v in source.extras.items()}}
        self._metadata, self._steps = dict(source.metadata), read_steps(source)
        self._stages: list[Mapping[str, Made]] = []
        self._params: dict[str, Any] = {}
        self._lossy: list[str] = []
        self._dropped: list[str] = []
        self._unused: list[str] = []
        self._left: list[Template] = []

    @collector_paused()
    def plan(self, stages: Sequence[Stage]) -> Plan:
        declared = {name: None for stage in stages for name in stage.params(self._given)}
        for name in self._given.keys() - declared.keys():
            raise RecipeError(f"{stages[0].document.origin} has no param {name!r}. {choices(name, declared)}")
        for stage in stages:
            self._apply(stage)
        checkpoint = self._checkpoint(lists=stages[-1].spec.lists and not stages[-1].inverted)
        guessed = [rule for stage in stages for rule in stage.rules if rule.guessed]
        return Plan(checkpoint, self._report(checkpoint), self._params, self._lossy, guessed, self._stages, self._left)

    def _apply(self, stage: Stage) -> None:
        undone = self._step_to_undo(stage)
        application = self._application(stage, undone)
        origin = self._source.origin if not self._stages else f"what the steps before made of {self._source.origin}"
        application.run(origin, self._is_allowed_unused)
        self._dropped += ancestors(self._stages, application.dropped)
        self._unused += ancestors(self._stages, application.unused)
        self._stages.append(application.made)
        self._tensors = {name: made.tensor for name, made in application.made.items()}
        self._params |= application.environment.params.known
        self._left += application.left
        self._lossy += application.environment.lossy
        last = self._steps[-1] if self._steps else None
        if stage.inverted and not undone and last and last.recipe == stage.name and not last.inverse:
            self._lossy.append(_edited_since(stage, last))
        self._record(application, undone)

    def _application(self, stage: Stage, undone: Step | None) -> Application:
        recorded = undone.params if undone else {}
        params = partial(Params, stage.params({*self._given, *recorded}), self._given, recorded, self._settings)
        if not stage.inverted:
            return Forward(stage, self._tensors, params, self._overflow)
        if undone and (undo := undone.unpack(self._source.origin)):
            tensors = self._tensors if self._stages else _as_made(self._source, undo)
            return Recorded(stage, tensors, params, self._overflow, undo)
        return Unrecorded(stage, self._tensors, params, self._overflow)

    def _step_to_undo(self, stage: Stage) -> Step | None:
        step = next((step for step in reversed(self._steps) if stage.made(step)), None)
        if step is not None and step.inverse == stage.inverted:
            recipe = f"the inverse of {stage.name!r}" if stage.inverted else repr(stage.name)
            raise RecipeError(
                f"{self._source.origin} has already been through {recipe}, and applying the same recipe twice would "
                "scramble it. Use it as it is, or go back the other way (--inverse)."
            )
        convention = stage.convention or _KEEP
        if step is None and not stage.inverted and convention in map(self._metadata.get, _LAYOUT_KEYS):
            raise RecipeError(
                f"{self._source.origin} is in the {convention} layout already, and {stage.name!r} would convert it a "
                "second time. Use it as it is. A recipe that changes no layouts should say `convention: keep`."
            )
        return step

    def _is_allowed_unused(self, name: str) -> bool:
        return any(map(self._may_leave, (name, *ancestors(self._stages, [name] if name in self._tensors else []))))

    def _record(self, application: Application, undone: Step | None) -> None:
        stage = application.stage
        stated = dict(stage.spec.metadata)
        if stage.convention not in (None, _KEEP):
            stated[CONVENTION_KEY] = str(stage.convention)
        stale = (*stated, *(() if stage.convention == _KEEP else _LAYOUT_KEYS))
        replaced = {key: self._metadata.pop(key) for key in stale if key in self._metadata}
        if undone is not None:
            self._steps.remove(undone)
            self._metadata |= undone.replaced
        else:
            undo = application.undo().pack() if isinstance(application, Forward) else None
            params = application.environment.params.known
            self._steps.append(Step(stage.name, stage.digest, stage.inverted, params, replaced, undo))
        if not stage.inverted:
            self._metadata |= stated

    def _checkpoint(self, lists: bool) -> Checkpoint:
        extras = Extras({name: extra.value for name, extra in self._tensors.items() if type(extra) is Extra})
        tensors = self._tensors
        if extras:
            tensors = {name: tensor for name, tensor in tensors.items() if type(tensor) is not Extra}
        self._metadata.pop(RECIPE_KEY, None)
        if self._steps:
            self._metadata[RECIPE_KEY] = encode_steps(self._steps)
        paths = paths_with_lists(self._tensors) if lists else inherited_paths(self._tensors, self._source.paths)
        return replace(self._source, tensors=tensors, extras=extras, metadata=self._metadata, paths=paths)

    def _report(self, checkpoint: Checkpoint) -> Report:
        report, before = Report(nbytes=checkpoint.nbytes), self._source.tensors
        ancestry = lineage(self._stages)
        for (name, tensor), sources in zip(self._tensors.items(), ancestry, strict=True):
            if type(tensor) is not Extra:
                (report.loaded if sources else report.initialized).append(name)
                if sources and before[sources[0]].type.name != tensor.type.name:
                    report.cast.append(name)
        # A later stage may drop one of several tensors that were made from the same source.
        alive = set(chain.from_iterable(ancestry)) if self._stages[1:] else ()
        report.dropped.extend(name for name in dict.fromkeys(self._dropped) if name not in alive)
        report.unused.extend(name for name in dict.fromkeys(self._unused) if name not in alive)
        return report


def _as_made(source: Checkpoint, undo: Undo) -> dict[str, Tensor]:
    """The source under the names that the recipe gave it. A file keeps extras that form a subtree as one value."""
    named = dict(source.tensors)
    for name, value in source.extras.items():
        leaves = {} if undo.memos.recall([name]) else trees.flatten({name: value})
        parts = {key: leaf for key, (_, leaf) in leaves.items()} if undo.memos.recall(leaves) else {name: value}
        named |= {key: Extra(part) for key, part in parts.items()}
    return named


def _edited_since(stage: Stage, step: Step) -> str:
    return (
        f"{stage.document.origin}: the source was made by another edition of this recipe, so its record is not used. "
        f"If the rules and their ops are still in the same order, add `formerly: {step.digest}`."
    )
