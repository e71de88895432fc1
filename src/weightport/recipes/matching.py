"""Finding the tensors that a rule takes, and running its ops on them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, repeat

from weightport.core.errors import RecipeError
from weightport.recipes.context import TENSOR_FACTS, Context, Environment
from weightport.recipes.expressions import Expression
from weightport.recipes.ops.fresh import Extra
from weightport.recipes.ops.groups import Stack
from weightport.recipes.patterns import Pattern
from weightport.recipes.pipelines import MisfitError, described
from weightport.recipes.record import Memo, by_outline, outline_of
from weightport.recipes.rules import Rule
from weightport.recipes.templates import Captures, Template


class Names:
    """The names of a source, indexed so that a template is tried only on those that it might match."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._outlines = by_outline(names)

    def candidates(self, template: Template) -> list[str]:
        if template.exact is not None:
            return [template.exact] if template.exact in self._names else []
        outlines: Collection[str] = self._outlines
        for literal in sorted(template.literals, key=len, reverse=True):
            piece = outline_of(literal)
            outlines = [outline for outline in outlines if piece in outline]
        return [name for outline in outlines for name in self._outlines[outline]]


class BoundRule:
    """A rule with its params filled in. `memos` holds what the record knows of each name, when undoing."""

    def __init__(self, rule: Rule, environment: Environment, memos: Mapping[str, Memo]) -> None:
        self.rule, self._environment, self._memos = rule, environment, memos
        own = {*rule.source.captures, *(rule.target.captures if rule.target else ()), *TENSOR_FACTS}
        # What a condition asked about other tensors cannot be asked again of the result.
        conditions = [condition for condition in rule.when if not (rule.inverted and condition.reads_source)]
        self.filters = [condition for condition in conditions if condition.names & own]
        self.is_active = all(condition(environment.params) for condition in conditions if not condition.names & own)
        self.is_optional = rule.optional or len(conditions) < len(rule.when)

    def templates(self, pattern: Pattern) -> list[list[Template]]:
        integers = self.rule.integers
        return [[Template(one, self._environment.params, integers) for one in member] for member in pattern.members]

    def find(self, names: Names, available: Collection[str]) -> list[Context]:
        """The rule's matches among the available names, as far as its conditions hold."""
        if self.rule.action == "make":
            return [self._context({}, [])]
        members = self.templates(self.rule.source)
        found = self._matches(members, names, available)
        if self.rule.target is None or (len(members) == 1 and len(members[0]) == 1):
            contexts = [self._context(captures, [name]) for name, captures, _, _ in found]
            contexts = list(filter(self._accepts, contexts)) if self.filters else contexts
        else:
            contexts = list(self._grouped(members, found))
        if not self.rule.inverted:
            self._check_expectations(contexts)  # Now, since a wrong rank explains more than the leftovers it causes.
        return contexts

    def _matches(
        self, members: list[list[Template]], names: Names, available: Collection[str]
    ) -> Iterator[tuple[str, Captures, int, int]]:
        tensors, memos, index = self._environment.tensors, self._memos, self.rule.index
        takes_extras = not self.rule.pipeline.ops and not self.rule.expect and not self.filters
        seen = set()
        for member, spellings in enumerate(members):
            for spelling, template in enumerate(spellings):
                for name in names.candidates(template):
                    if name not in available or name in seen or (name in memos and memos[name].rule != index):
                        continue
                    captures = template.match(name)
                    if captures is not None and (takes_extras or type(tensors[name]) is not Extra):
                        seen.add(name)
                        yield name, captures, member, spelling

    def _grouped(
        self, members: list[list[Template]], found: Iterator[tuple[str, Captures, int, int]]
    ) -> Iterator[Context]:
        order = sorted(self.rule.source.captures)
        groups: dict[tuple[object, ...], tuple[Captures, list[tuple[int, int, str]]]] = {}
        for name, captures, member, spelling in found:
            key = tuple([captures[capture] for capture in order])
            groups.setdefault(key, (captures, []))[1].append((member, spelling, name))
        everyone, inverted = tuple(range(len(members))), self.rule.inverted
        for captures, entries in groups.values():
            present, spellings, names = zip(*entries, strict=True)
            context = self._context(captures, names)
            # An inverse tests its conditions by running, which takes the whole group.
            if self.filters and (present == everyone or not inverted) and not self._accepts(context):
                continue
            if present != everyone:
                raise _incomplete(members, captures, entries)
            if any(spellings) and not inverted:
                context.memo.spelling = list(spellings)
            yield context

    def _context(self, captures: Captures, names: Sequence[str]) -> Context:
        memo = self._memos.get(names[0]) if self._memos and names else None
        if memo is None:
            memo = Memo(self.rule.index)
        else:
            memo = memo.copy()
            captures.update(memo.captures)
        tensors = self._environment.tensors
        return Context(
            self._environment,
            self.rule.where,
            captures,
            [tensors[name] for name in names],
            [(name,) for name in names],
            memo,
        )

    def _accepts(self, context: Context) -> bool:
        if not self.rule.inverted:
            return all(condition(context) for condition in self.filters)
        stacks = any(isinstance(op, Stack) for op in self.rule.pipeline.stacks)
        if context.name in self._memos or self.rule.refusal or stacks:
            return True
        # The conditions are about the tensor that the inverse makes, so it has to be tried.
        try:
            results = self.rule.pipeline.run([replace(context, memo=Memo(self.rule.index))])
        except MisfitError:
            return False
        return all(condition(result) for condition in self.filters for result in results)

    def precisions(self, names: Names) -> dict[str, int]:
        """For each name that fits the rule's patterns, taken or not, how many of its characters they spell out."""
        templates = [template for member in self.templates(self.rule.source) for template in member]
        fitting = ((one, name) for one in templates for name in names.candidates(one) if one.match(name) is not None)
        return {name: sum(map(len, template.literals)) for template, name in fitting}

    def check_uniform(self, contexts: list[Context], capture: str, layers: int) -> None:
        """Whatever the rule takes from one layer, it must find in all, and in the same shape."""
        found: dict[tuple[tuple[str, object], ...], dict[object, Context]] = {}
        for context in contexts:
            others = tuple(item for item in context.captures.items() if item[0] != capture)
            layer = found.setdefault(others, {})
            layer[context(capture)] = context
            _check_alike(next(iter(layer.values())), context)
        for others, indices in found.items():
            if (gap := next((index for index in range(layers) if index not in indices), None)) is not None:
                name = self.templates(self.rule.source)[0][0].render({**dict(others), capture: gap})
                raise RecipeError(f"{name!r} is missing, although other layers have such a tensor.")

    def run(self, contexts: list[Context]) -> list[Context]:
        if self.rule.refusal and contexts:
            raise RecipeError(self.rule.refusal)
        contexts = self.rule.pipeline.run(contexts)
        if self.rule.inverted:
            self._check_expectations(contexts)
        return contexts

    def _check_expectations(self, contexts: list[Context]) -> None:
        for condition in self.rule.expect:
            if self.rule.inverted and condition.reads_source:
                continue
            for context in contexts:
                if not condition(context):
                    raise _unexpected(condition, self.rule.when, context)

    def namer(self) -> Callable[[Context], list[str]]:
        """A function that gives the names to write for a match that went through the ops."""
        if self.rule.target is None:
            return lambda context: [context.name]
        members, needed = self.templates(self.rule.target), self.rule.target.captures
        lost = sorted(self.rule.source.captures - needed - self.rule.stacked)

        def forwards(context: Context) -> list[str]:
            if lost:
                context.memo.captures = {name: context.captures[name] for name in lost}
            return [spellings[0].render(context.captures) for spellings in members]

        def backwards(context: Context) -> list[str]:
            if unknown := needed.difference(context.captures):
                raise RecipeError(f"{context.name!r} has no record of what {{{min(unknown)}}} was in its old name.")
            chosen = zip(members, chain(context.memo.spelling, repeat(0)), strict=False)
            return [spellings[choice % len(spellings)].render(context.captures) for spellings, choice in chosen]

        return backwards if self.rule.inverted else forwards


def _check_alike(first: Context, other: Context) -> None:
    for position, (wanted, found) in enumerate(zip(first.tensors, other.tensors, strict=True)):
        if found.shape != wanted.shape:
            raise RecipeError(
                f"{other.sources[position][0]!r} is {list(found.shape)} but {first.sources[position][0]!r} is "
                f"{list(wanted.shape)}, and the layers should be alike."
            )


def _unexpected(condition: Expression, when: tuple[Expression, ...], context: Context) -> RecipeError:
    params = context.environment.params
    used = sorted(name for one in (condition, *when) for name in one.names if name in params)
    values = ", ".join(f"{name}={params(name)}" for name in dict.fromkeys(used))
    advice = f" That is with {values}; check it against the source." if used else ""
    return RecipeError(
        f"{context.name!r} is {described(context.tensors)}, but the rule expects {condition.text}.{advice}"
    )


def _incomplete(members: list[list[Template]], captures: Captures, entries: list[tuple[int, int, str]]) -> RecipeError:
    present: dict[int, str] = {}
    for member, _, name in entries:
        if present.setdefault(member, name) != name:
            return RecipeError(
                f"both {present[member]!r} and {name!r} are present, and the rule takes them for spellings of one "
                "tensor. Drop the stale one in an earlier rule."
            )
    absent = next(spellings[0] for member, spellings in enumerate(members) if member not in present)
    return RecipeError(
        f"{entries[0][2]!r} belongs to a group with {absent.render(captures)!r}, which is missing "
        "(or an earlier rule took it)."
    )
