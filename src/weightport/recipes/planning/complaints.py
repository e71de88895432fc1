"""What to say when a recipe does not fit its source, with a guess at why."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from weightport.core.errors import RecipeError
from weightport.core.names import closest, listing
from weightport.recipes.patterns import Pattern
from weightport.recipes.planning.matching import BoundRule, Names
from weightport.recipes.stages import Stage
from weightport.tensors.tensor import Tensor

_MAX_RULES_SHOWN = 5


def mismatch(
    stage: Stage, idle: Sequence[BoundRule], stray: Collection[str], tensors: Mapping[str, Tensor], origin: str
) -> RecipeError:
    """For the rules that took nothing and the tensors that no rule took."""
    names, where = Names(tensors), stage.document.origin
    if len(idle) > _MAX_RULES_SHOWN and 0 < len(stray) == len(tensors) - len(names.extras):
        return RecipeError(
            f"{where}: no rule matches anything in {origin}. Is this the right recipe and direction, or is a prefix "
            f"in the way (--subtree)? The first rule looks for {idle[0].rule.source.text!r}, and the source has:\n"
            f"{listing(stray)}"
        )
    problems = [_idle(stage, bound, names, stray or tensors, origin) for bound in idle[:_MAX_RULES_SHOWN]]
    if more := len(idle[_MAX_RULES_SHOWN:]):
        problems.append(f"{more} more rules match nothing. Is this the right recipe for the source?")
    if stray:
        problems.append(
            f"{where}: no rule takes {len(stray):,} of the tensors in {origin}:\n"
            f"{listing(stray)}\nAdd a rule or a `drop` for them."
        )
    return RecipeError("\n".join(problems))


def _idle(stage: Stage, bound: BoundRule, names: Names, left: Collection[str], origin: str) -> str:
    rule = bound.rule
    if not rule.when and bound.precisions(names, rule.source):
        return f"{rule.where}: {rule.source.text!r} matches nothing that earlier rules have left. Move it up."
    conditions = f" where {' and '.join(condition.text for condition in rule.when)}" if rule.when else ""
    return (
        f"{rule.where}: {rule.source.text!r} matches nothing in {origin}{conditions}."
        f"{next(_hints(stage, bound, names, left), '')} Correct the rule, or mark it `optional: true`."
    )


def _hints(stage: Stage, bound: BoundRule, names: Names, left: Collection[str]) -> Iterator[str]:
    """The likeliest first."""
    pattern = bound.rule.source
    texts = [part for spelling in pattern.spellings for part in spelling if isinstance(part, str)]
    if wildcard := re.search(r"\*|\\[dw]", " ".join(texts)):
        yield f" A {wildcard[0]} is plain text: {{x}} stands for one segment, and {{x...}} for several."
    if not stage.inverted and stage.renaming.apply(pattern.text)[1]:
        yield " Rules see the names as they are after `strip` and `replace`."
    if not bound.precisions(names, pattern):
        last_first = sorted(pattern.captures, key=lambda name: -pattern.text.rfind(f"{{{name}"))
        gains = {name: len(bound.precisions(names, pattern.spanning({name}))) for name in last_first}
        if any(gains.values()):
            capture = max(gains, key=gains.__getitem__)
            yield f" {{{capture}}} stops at a dot; {{{capture}...}} would match."
        if bound.precisions(names, _under_any_prefix(pattern)):
            yield " A pattern must match the whole name; with {path...}. before it, this one would."
    for text in re.split(r" \| |, ", pattern.text)[:4]:
        if near := closest(text, sorted(left)):
            yield f" The nearest name is {near!r}."


def _under_any_prefix(pattern: Pattern) -> Pattern:
    (prefix,) = Pattern.parse("{any_prefix...}.", ()).spellings
    return Pattern(pattern.text, (tuple(prefix + spelling for spelling in pattern.spellings),))
