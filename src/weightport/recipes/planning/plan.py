"""A recipe bound to a source."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from weightport.core.errors import RecipeError
from weightport.core.names import fold, printable
from weightport.core.sizes import format_size
from weightport.recipes.planning.applying import Made
from weightport.recipes.rules import Rule
from weightport.recipes.templates import Template
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.report import Report

_MAX_LISTED = 6


class Plan(Struct, frozen=True, dict=True, eq=False):
    """Every target tensor as an expression of source tensors, built and checked from headers alone."""

    checkpoint: Checkpoint
    """The lazy result."""
    report: Report
    params: Mapping[str, Any]
    """The values that were given or needed."""
    lossy: Sequence[str]
    """What an inverse could not restore or had to assume, a sentence each."""
    guessed: Sequence[Rule]
    stages: Sequence[Mapping[str, Made]]
    left: Sequence[Template]

    def leaves(self, name: str) -> bool:
        """Whether a `leave` rule says that the model keeps its own value for this name."""
        return any(template.match([name]) for template in self.left)

    def require_accepted(self) -> None:
        if self.guessed:
            rules = "\n".join(f"  {rule}" for rule in self.guessed[:10])
            raise RecipeError(
                f"{len(self.guessed)} of the recipe's rules are guesses:\n{rules}\nCheck them, then edit them, "
                "delete their `guessed:` lines, or accept them all with recipe.accept() (--accept-guesses)."
            )

    @cached_property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """For each name in the result, the names in the source that it is made from."""
        return dict(zip(self.stages[-1], lineage(self.stages), strict=True))

    def _ops(self, name: str) -> tuple[str, ...]:
        ops: list[str] = []
        for stage in reversed(self.stages):
            made = stage[name]
            ops[:0] = made.rule.pipeline.texts if made.rule else ()
            if not made.sources:
                break
            name = made.sources[0]
        return tuple(ops)

    def __str__(self) -> str:
        alike: dict[tuple[Any, ...], list[str]] = {}
        for name, tensor in self.checkpoint.items():
            alike.setdefault((tensor.type, tensor.shape, self._ops(name)), []).append(name)
        positions = {name: position for position, name in enumerate(self.checkpoint)}
        entries = [(names, label, *key) for key, group in alike.items() for label, names in fold(group).items()]
        lines = []
        for names, label, type, shape, ops in sorted(entries, key=lambda entry: positions[entry[0][0]]):
            sources = list(fold(dict.fromkeys(source for name in names for source in self.sources[name])))
            lines.append(f"{label}  {type} {list(shape)}")
            if sources != [label] or ops:
                origin = ", ".join(sources[:_MAX_LISTED] + ["..."] * (len(sources) > _MAX_LISTED))
                lines.append(f"    <- {'  |  '.join(filter(None, (origin, *ops)))}")
        lines += [f"{name}  (no tensor)" for name in fold(self.checkpoint.extras)]
        lines += [f"dropped: {label}" for label in fold(self.report.dropped)]
        lines += [f"unused: {label}" for label in fold(self.report.unused)]
        lines += [f"guessed: {rule}" for rule in self.guessed]
        lines += [f"lossy: {sentence}" for sentence in self.lossy]
        lines += [f"param: {name}={value}" for name, value in self.params.items()]
        return "\n".join(map(printable, [*lines, f"{self.report}; {format_size(self.report.nbytes)}"]))

    def __repr__(self) -> str:
        return f"<Plan: {self.report}>"


def lineage(stages: Sequence[Mapping[str, Made]]) -> list[tuple[str, ...]]:
    """The `ancestors` of every name after the last of these stages."""
    *earlier, last = stages
    return [ancestors(earlier, made.sources) if earlier else made.sources for made in last.values()]


def ancestors(stages: Sequence[Mapping[str, Made]], names: Sequence[str]) -> tuple[str, ...]:
    """The names before the first of these stages from which these names after the last are made."""
    for stage in reversed(stages):
        names = [source for name in names for source in stage[name].sources]
    return tuple(dict.fromkeys(names))
