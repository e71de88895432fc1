"""One link of a recipe's chain: a document, checked and parsed."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from weightport.core.errors import RecipeError
from weightport.recipes.context import TENSOR_FACTS
from weightport.recipes.document import Document, fingerprint
from weightport.recipes.messages import choices, citing
from weightport.recipes.ops.axes import Rearrange
from weightport.recipes.ops.groups import Only
from weightport.recipes.record import Step
from weightport.recipes.renaming import Renaming
from weightport.recipes.rules import Rule
from weightport.recipes.spec import ParamSpec, RecipeSpec, listed

_REMARKS = ("guessed", "comment")


class Stage(Struct, frozen=True, dict=True):
    name: str
    document: Document
    spec: RecipeSpec
    rules: tuple[Rule, ...]
    """As they are written, whichever way the stage runs."""
    inverted: bool

    @classmethod
    def parse(cls, document: Document, name: str) -> "Stage":
        spec = document.validate()
        for param in spec.params:
            if not param.isidentifier() or param in TENSOR_FACTS:
                raise RecipeError(f"{document.cite('params', param)}: a param cannot be named {param!r}.")
        if "" in (old.strip(".") for old in spec.replace):
            raise RecipeError(f"{document.cite('replace')}: there is nothing to replace in an empty name.")
        rules = []
        for index, (where, rule) in enumerate(zip(document.rule_places(), spec.rules, strict=True)):
            marked = rule.guessed and rule.guessed in (True, guess_mark(document.data["rules"][index]))
            with citing(where):
                rules.append(Rule.parse(rule, spec.params, where, index, bool(marked)))
        captures = {name for rule in rules for side in (rule.source, rule.target) if side for name in side.captures}
        for capture in set(listed(spec.uniform)) - captures:
            raise RecipeError(
                f"{document.cite('uniform')}: no rule captures {{{capture}}}. {choices(capture, captures)}"
            )
        return cls(name, document, spec, tuple(rules), spec.inverse)

    def params(self, given: Collection[str]) -> dict[str, ParamSpec]:
        """A bare value is a default. The size of an axis may be `given` without being declared."""
        ops = (op.op if isinstance(op, Only) else op for rule in self.rules for op in rule.pipeline.ops)
        axes = {axis for op in ops if isinstance(op, Rearrange) for axis in op.axes if axis not in op.sizes}
        return dict.fromkeys(axes.intersection(given).difference(TENSOR_FACTS), ParamSpec()) | {
            name: spec if isinstance(spec, ParamSpec) else ParamSpec() if spec is None else ParamSpec(default=spec)
            for name, spec in self.spec.params.items()
        }

    @property
    def data(self) -> dict[str, Any]:
        """The document as it now stands: with its direction, and a mark on just the rules that are still guesses."""
        data = {key: value for key, value in self.document.data.items() if key != "inverse"}
        rules = [{key: value for key, value in rule.items() if key != "guessed"} for rule in data.get("rules", ())]
        for rule, written in zip(self.rules, rules, strict=True):
            if rule.guessed:
                written["guessed"] = guess_mark(written)
        return {**({"inverse": True} if self.inverted else {}), **data, "rules": rules}

    @property
    def convention(self) -> str | None:
        return self.spec.convention and self.spec.convention.strip().lower()

    @property
    def renaming(self) -> Renaming:
        return Renaming.parse(listed(self.spec.strip), self.spec.replace)

    @cached_property
    def digest(self) -> str:
        """Equal for recipes that differ only in remarks, layout or direction."""
        data = self.document.data
        rules = [guess_mark(rule) for rule in data.get("rules", ())]
        return fingerprint({**data, "rules": rules}, ("version", "description", "formerly", "inverse", *_REMARKS))

    def made(self, step: Step) -> bool:
        """Whether a step in a record is this stage's, in either direction and in any edition listed in `formerly`."""
        return step.digest == self.digest or step.digest in listed(self.spec.formerly)

    @property
    def running_rules(self) -> list[Rule]:
        if not self.inverted:
            return list(self.rules)
        return [rule.inverse() for rule in self.rules if rule.action != "drop"]

    def inverse(self) -> "Stage":
        stage = replace(self, inverted=not self.inverted)
        certain = [rule for rule in stage.running_rules if rule.refusal and not rule.optional and not rule.when]
        if certain:
            raise RecipeError("\n".join(f"{rule.where}: {rule.refusal}" for rule in certain))
        return stage

    def accept(self) -> "Stage":
        return replace(self, rules=tuple(replace(rule, guessed=False) for rule in self.rules))


def guess_mark(rule: Mapping[str, Any]) -> str:
    """The value of `guessed:`. It fits the rule only as it stands, so an edit clears the mark."""
    return fingerprint(rule, _REMARKS)[:9]
