"""Finding the tensors that a rule takes, and running its ops on them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, groupby, repeat

from msgspec.structs import replace

from weightport.core.errors import RecipeError
from weightport.recipes.context import TENSOR_FACTS, Context, Environment
from weightport.recipes.expressions import Expression
from weightport.recipes.ops.fresh import Extra
from weightport.recipes.ops.groups import Stack
from weightport.recipes.patterns import Pattern
from weightport.recipes.pipelines import MisfitError, described
from weightport.recipes.record import Memo
from weightport.recipes.rules import Rule
from weightport.recipes.templates import Captures, Template
from weightport.tensors.tensor import Tensor

_Members = list[list[Template]]  # For each member of a group, its alternative spellings.
_Found = tuple[int, int, dict[str, Captures]]  # A member, one of its spellings, and the names that fit it.
_Entry = tuple[int, int, str]  # The same, with one such name.


class Names:
    """The names of a source, indexed so that a template is tried only on those that it might match."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.extras = [name for name, tensor in tensors.items() if type(tensor) is Extra]
        self._names = tensors
        self._groups: dict[bytes, list[str]] = defaultdict(list)
        for name in tensors:
            self._groups[_without_digits(name)].append(name)

    def candidates(self, template: Template) -> list[str]:
        if template.exact is not None:
            return [template.exact] if template.exact in self._names else []
        keys: Collection[bytes] = self._groups
        for literal in sorted(map(_without_digits, template.literals), key=len, reverse=True):
            keys = [key for key in keys if literal in key]
        return [name for key in keys for name in self._groups[key]]


def _without_digits(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass").translate(None, b"0123456789")


class BoundRule:
    """A rule with its params filled in. `memos` holds what the record knows of each name, when undoing."""

    def __init__(self, rule: Rule, environment: Environment, memos: Mapping[str, Memo]) -> None:
        self.rule, self._environment, self._memos = rule, environment, memos
        self._tensor, self._blank_memo = environment.tensors.__getitem__, Memo(rule.index)
        self._verdicts: dict[tuple[str, object], object] = {}
        own = {*rule.source.captures, *(rule.target.captures if rule.target else ()), *TENSOR_FACTS}
        conditions = self._askable(rule.when)
        self.filters = [condition for condition in conditions if condition.names & own]
        self.is_active = all(condition(environment.params) for condition in conditions if not condition.names & own)
        self.is_optional = rule.optional or len(conditions) < len(rule.when)

    def templates(self, pattern: Pattern) -> _Members:
        integers = self.rule.integers
        return [[Template(one, self._environment.params, integers) for one in member] for member in pattern.members]

    def find(self, names: Names, available: Collection[str]) -> list[Context]:
        """The rule's matches among the available names, as far as its conditions hold."""
        if self.rule.action == "make":
            return [self._context({}, [])]
        members = self.templates(self.rule.source)
        found = self._matches(members, names, available)
        if self.rule.target is None or len(self.rule.source.spellings) == 1:
            alone = chain.from_iterable(matches.items() for _, _, matches in found)
            contexts = [self._context(captures, (name,)) for name, captures in alone]
            contexts = list(filter(self._accepts, contexts)) if self.filters else contexts
        else:
            contexts = list(self._grouped(members, found))
        if not self.rule.inverted:
            self._check_expectations(contexts)  # Now, since a wrong rank explains more than the leftovers it causes.
        return contexts

    def _matches(self, members: _Members, names: Names, available: Collection[str]) -> Iterator[_Found]:
        memos, index = self._memos, self.rule.index
        takes_extras = not self.rule.pipeline.ops and not self.rule.expect and not self.filters
        barred = set(() if takes_extras else names.extras)
        for member, spellings in enumerate(members):
            for spelling, template in enumerate(spellings):
                free = [name for name in names.candidates(template) if name in available and name not in barred]
                if memos:
                    free = [name for name in free if name not in memos or memos[name].rule == index]
                matches = template.match(free)
                barred.update(matches)
                yield member, spelling, matches

    def _grouped(self, members: _Members, found: Iterator[_Found]) -> Iterator[Context]:
        order = sorted(self.rule.source.captures)
        groups: dict[tuple[object, ...], tuple[Captures, list[_Entry]]] = {}
        for member, spelling, matches in found:
            for name, captures in matches.items():
                key = tuple(map(captures.__getitem__, order))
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
                context.memo = replace(context.memo, spelling=list(spellings))
            yield context

    def _context(self, captures: Captures, names: Sequence[str]) -> Context:
        memo = self._blank_memo
        if self._memos and names:
            memo = self._memos.get(names[0], memo)
            captures.update(memo.captures)
        tensors = [*map(self._tensor, names)]
        return Context(self._environment, self.rule.where, captures, tensors, [*zip(names)], memo)

    def _accepts(self, context: Context) -> bool:
        if not self.rule.inverted:
            return self._first_unmet(self.filters, context) is None
        stacks = any(isinstance(op, Stack) for op in self.rule.pipeline.stacks)
        if context.name in self._memos or self.rule.refusal or stacks:
            return True
        # The conditions are about the tensor that the inverse makes, so it has to be tried.
        try:
            results = self.rule.pipeline.run([replace(context, memo=self._blank_memo)])
        except MisfitError:
            return False
        return not any(self._first_unmet(self.filters, result) for result in results)

    def precisions(self, names: Names, pattern: Pattern) -> dict[str, int]:
        """For each name that fits a pattern, taken or not, how many of its characters the pattern spells out."""
        templates = chain.from_iterable(self.templates(pattern))
        return {name: sum(map(len, one.literals)) for one in templates for name in one.match(names.candidates(one))}

    def run(self, contexts: list[Context]) -> list[Context]:
        if self.rule.refusal and contexts:
            raise RecipeError(self.rule.refusal)
        contexts = self.rule.pipeline.run(contexts)
        if self.rule.inverted:
            self._check_expectations(contexts)
        return contexts

    def _check_expectations(self, contexts: list[Context]) -> None:
        expected = self._askable(self.rule.expect)
        for context in contexts if expected else ():
            if unmet := self._first_unmet(expected, context):
                raise _unexpected(unmet, self.rule, context)

    def _askable(self, conditions: Sequence[Expression]) -> list[Expression]:
        """What a condition asked about other tensors cannot be asked again of the result."""
        return [condition for condition in conditions if not (self.rule.inverted and condition.reads_source)]

    def _first_unmet(self, conditions: list[Expression], context: Context) -> Expression | None:
        """A model has few shapes and many tensors, so a condition that uses no capture is tested once for each."""
        facts = (context.tensors[0].shape, context.tensors[0].type.name) if context.tensors else ()
        for condition in conditions:
            key = (condition.text, facts)
            if key not in self._verdicts or not condition.names.isdisjoint(context.captures):
                self._verdicts[key] = condition(context)
            if not self._verdicts[key]:
                return condition
        return None

    def target_names(self, contexts: list[Context]) -> list[str]:
        """The name of each tensor of each match that went through the ops."""
        target = self.rule.target
        if target is None:
            return [context.name for context in contexts]
        members = self.templates(target)
        if self.rule.inverted:
            return _old_names(members, target, contexts)
        if lost := sorted(self.rule.source.captures - target.captures - self.rule.stacked):
            for context in contexts:
                context.memo = replace(context.memo, captures={name: context.captures[name] for name in lost})
        templates = [spellings[0] for spellings in members]
        names = _rendered(templates, contexts)
        if templates[0].is_ambiguous:
            _note_misreadings(templates[0], names[:: len(templates)], contexts)
        return names


def _rendered(templates: list[Template], contexts: list[Context]) -> list[str]:
    captures = [context.captures for context in contexts]
    return list(chain.from_iterable(zip(*(template.render(captures) for template in templates), strict=True)))


def _note_misreadings(template: Template, names: list[str], contexts: list[Context]) -> None:
    """Record the captures that the inverse would read wrongly from a new name."""
    try:
        readings = template.match(names)
    except RecipeError:  # It has a field that cannot be read at all, which an inverse will say.
        return
    for name, context in zip(names, contexts, strict=True):
        read = readings.get(name, {})
        if wrong := {key: context.captures[key] for key in read if read[key] != context.captures[key]}:
            context.memo = replace(context.memo, captures=context.memo.captures | wrong)


def _old_names(members: _Members, pattern: Pattern, contexts: list[Context]) -> list[str]:
    """The names that an inverse gives back, spelt as they were."""
    for context in contexts:
        if unknown := pattern.captures.difference(context.captures):
            raise RecipeError(f"{context.name!r} has no record of what {{{min(unknown)}}} was in its old name.")
    names = []
    for choices, alike in groupby(contexts, lambda context: context.memo.spelling):
        chosen = zip(members, chain(choices, repeat(0)), strict=False)
        names += _rendered([spellings[choice % len(spellings)] for spellings, choice in chosen], list(alike))
    return names


def _unexpected(condition: Expression, rule: Rule, context: Context) -> RecipeError:
    params = context.environment.params
    used = sorted(name for one in (condition, *rule.when) for name in one.names if name in params.declared)
    values = ", ".join(f"{name}={params(name)}" for name in dict.fromkeys(used))
    advice = f" That is with {values}; check it against the source." if used else ""
    problem = f"{context.name!r} is {described(context.tensors)}, but the rule expects {condition.text}."
    return RecipeError(f"{problem}{advice} {rule.comment}".rstrip())


def _incomplete(members: _Members, captures: Captures, entries: list[_Entry]) -> RecipeError:
    present: dict[int, str] = {}
    for member, _, name in entries:
        if present.setdefault(member, name) != name:
            return RecipeError(
                f"both {present[member]!r} and {name!r} are present, and the rule takes them for spellings of one "
                "tensor. Drop the stale one in an earlier rule; or, if they are two tensors, write {a,b} for {a|b}."
            )
    absent = next(spellings[0] for member, spellings in enumerate(members) if member not in present)
    return RecipeError(
        f"{entries[0][2]!r} belongs to a group with {absent.render([captures])[0]!r}, which is missing "
        "(or an earlier rule took it)."
    )
