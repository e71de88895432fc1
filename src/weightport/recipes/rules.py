"""A rule, checked as far as it can be without a source, and its inverse."""

from collections.abc import Collection, Iterator
from itertools import starmap
from typing import Literal

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from weightport.core.dtypes import dtype_of
from weightport.core.errors import RecipeError
from weightport.recipes.context import TENSOR_FACTS
from weightport.recipes.expressions import Expression, parse_expression
from weightport.recipes.messages import choices
from weightport.recipes.ops.fresh import Init
from weightport.recipes.ops.groups import Stack, Tie
from weightport.recipes.patterns import Pattern, captures_of
from weightport.recipes.pipelines import Pipeline
from weightport.recipes.spec import Conditions, Names, RuleSpec, Value, listed

Action = Literal["from", "read", "drop", "leave", "make"]

_NOTHING = Pattern("", ())


class Rule(Struct, frozen=True):
    """One rule of a recipe. `str()` gives its place and its patterns."""

    where: str
    index: int
    action: Action
    source: Pattern
    target: Pattern | None
    """None keeps each name."""
    pipeline: Pipeline = Pipeline()
    stated_inverse: Pipeline | None = None
    when: tuple[Expression, ...] = ()
    expect: tuple[Expression, ...] = ()
    same_as: Pattern | None = None
    optional: bool = False
    guessed: bool = False
    comment: str = ""
    inverted: bool = False
    refusal: str | None = None
    """Why this inverse cannot run, for a rule that may never have to."""

    @classmethod
    def parse(cls, spec: RuleSpec, params: Collection[str], where: str, index: int, guessed: bool) -> "Rule":
        action, source = _action(spec, params)
        # `{path}` in `to` holds the dots of `{path...}` in `from`, and the inverse must read it so.
        target = None if spec.to is UNSET else Pattern.parse(spec.to, params).spanning(source.spans)
        pipeline = Pipeline.parse(listed(spec.ops), source, target)
        stated = None
        if spec.inverse is not None:
            # Numbered after the written ops, so that these find no notes that were meant for others.
            stated = Pipeline.parse(listed(spec.inverse), target or source, target and source, len(pipeline.ops))
        rule = cls(
            where,
            index,
            action,
            source,
            target,
            pipeline,
            stated_inverse=stated,
            when=tuple(_conditions(spec.when)),
            expect=tuple(_conditions(spec.expect)),
            same_as=None if spec.same_as is None else Pattern.parse(spec.same_as, params),
            optional=spec.optional,
            guessed=guessed,
            comment=spec.comment,
        )
        rule._check_names(params)
        return rule

    def _check_names(self, params: Collection[str]) -> None:
        known = self.source.captures
        if self.target and any(captures_of(spelling) != known for spelling in self.source.spellings):
            raise RecipeError(f"every name in {self.source.text!r} must have the same captures.")
        for condition in self.when + self.expect:
            for name in condition.names.difference(known, params, TENSOR_FACTS):
                advice = choices(name, [*known, *params, *TENSOR_FACTS])
                raise RecipeError(f"a condition uses the unknown {name!r}. {advice} Text needs quotes.")
        for op in self.pipeline.stacks:
            if (op.over in known) != isinstance(op, Stack) or not self.target:
                raise RecipeError(f"for `{op}`, {{{op.over}}} must be on one side of the rule, and only there.")
            known ^= {str(op.over)}
        for pattern in filter(None, (self.target, self.same_as)):
            for name in pattern.captures - known:
                raise RecipeError(f"{{{name}}} in {pattern.text!r} has no value. {choices(name, [*known, *params])}")
        if self.action == "make" and not self.pipeline.initializes:
            raise RecipeError("a rule needs `from`, `read` or `drop`, unless its op is `init`.")
        if Init("empty") in (ops := self.pipeline.ops) and any(op not in (Init("empty"), Tie()) for op in ops):
            raise RecipeError("an empty subtree takes no other ops.")

    @property
    def stacked(self) -> frozenset[str]:
        """The captures that are stacked or unstacked over."""
        return frozenset(str(op.over) for op in self.pipeline.stacks)

    @property
    def integers(self) -> frozenset[str]:
        return self.source.integers | (self.target or _NOTHING).integers | self.stacked

    def inverse(self) -> "Rule":
        """The rule that undoes this one; what a rule derived, initialized or left to the model is dropped."""
        source, target = (self.target, self.source) if self.target else (self.source, None)
        if self.action != "from" or self.pipeline.initializes:
            return Rule(self.where, self.index, "drop", source, None, optional=True, inverted=True)
        rule = replace(self, source=source, target=target, inverted=True)
        try:
            return replace(rule, pipeline=self.stated_inverse or self.pipeline.inverse())
        except RecipeError as error:
            return replace(rule, refusal=str(error))

    def __str__(self) -> str:
        if self.action in ("drop", "leave"):
            return f"{self.where}: {self.action} {self.source}"
        ops = f" ({', '.join(self.pipeline.texts)})" if self.pipeline.ops else ""
        return f"{self.where}: {self.source} -> {self.target or self.source}{ops}"

    def __repr__(self) -> str:
        return f"<Rule {self}>"


def _action(spec: RuleSpec, params: Collection[str]) -> tuple[Action, Pattern]:
    given: dict[Action, Names | UnsetType] = {
        "from": spec.source,
        "read": spec.read,
        "drop": spec.drop,
        "leave": spec.leave,
    }
    found = [(action, Pattern.parse(names, params)) for action, names in given.items() if names is not UNSET]
    if len(found) > 1:
        raise RecipeError("a rule has only one of `from`, `read`, `drop` and `leave`.")
    action, source = found[0] if found else ("make", _NOTHING)
    if action in ("drop", "leave") and (spec.to is not UNSET or spec.ops or spec.inverse):
        raise RecipeError(f"a `{action}` rule has no `to`, `ops` or `inverse`.")
    if action != "drop" and spec.same_as is not None:
        raise RecipeError("`same_as` belongs in a `drop` rule.")
    if action in ("read", "make") and spec.to is UNSET:
        raise RecipeError("a rule needs `from` or `drop`, or else `to` for the name that it makes.")
    return action, source


def _conditions(written: Conditions) -> Iterator[Expression]:
    texts = starmap(_comparison, written.items()) if isinstance(written, dict) else listed(written)
    return map(parse_expression, texts)


def _comparison(name: str, value: Value) -> str:
    """`name: value` in a condition, as an expression. A list means any of its items, except for a shape."""
    if name == "shape" and isinstance(value, list):
        return f"fits(shape, [{', '.join('null' if size in (None, -1) else str(size) for size in value)}])"
    if name == "ndim" and not all(isinstance(rank, int) for rank in listed(value)):
        raise RecipeError(f"`ndim` is a number, never {value!r}. Write a comparison as text: `when: ndim > 1`.")
    if name == "dtype":
        value = [dtype_of(item).name for item in listed(value)]
    return f"{name} in {value!r}" if isinstance(value, list) else f"{name} == {value!r}"
