"""Folds the applications of rules, tensor by tensor, into rules with patterns."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from weightport.core.names import fold
from weightport.inference.matches.links import Op
from weightport.inference.writing import numbering
from weightport.inference.writing.numbering import Row, Term
from weightport.recipes.patterns import escape
from weightport.tracing.traces import Weight

Action = Literal["from", "read", "drop", "leave", "make"]

_FEW_RULES = 24
"""Up to here, rules are easier to read with one layer in each."""


@dataclass(frozen=True)
class Entry:
    """One application of a rule."""

    action: Action
    sources: tuple[Weight, ...]
    targets: tuple[Weight, ...] = ()
    ops: list[Op] = field(default_factory=list)
    comment: str = ""
    is_guess: bool = False
    alternatives: Sequence[Entry] = ()
    keys: dict[str, Any] = field(default_factory=dict)
    """Any more keys of the rule."""

    @property
    def weights(self) -> tuple[Weight, ...]:
        return (*self.sources, *self.targets)

    @cached_property
    def row(self) -> Row:
        """The numbers in its names, and last the places in the stacks of its source and of its target."""
        places = (place for side in (self.sources, self.targets) for place in _places(side).values())
        return (*(number for weight in self.weights for number in numbering.numbers(weight.name)), *places)

    @cached_property
    def form(self) -> tuple[object, ...]:
        """Equal for the entries that might be one rule."""
        outlines = [numbering.outline(weight.name) for weight in self.weights]
        stacks = [tuple(_places(side)) for side in (self.sources, self.targets)]
        return (self.action, len(self.sources), *outlines, *stacks, repr(self.ops), repr(self.keys))


@dataclass(frozen=True)
class Rule:
    entries: Sequence[Entry]
    sources: list[str]
    targets: list[str]
    ops: list[Op]
    when: list[str]
    values: list[dict[str, int]]
    """Of the captures, for each entry."""
    members: Sequence[Rule] = ()
    """The rules that were merged into this one."""

    @property
    def example(self) -> Entry:
        """The entry whose comment the rule takes: a guess, if there is one."""
        return max(self.entries, key=lambda entry: entry.is_guess)

    def written(self) -> dict[str, Any]:
        """As a recipe holds it, with no comment."""
        action = self.example.action
        keys = {action: self.targets} if action == "leave" else {action: self.sources, "to": self.targets}
        data: dict[str, Any] = {key: _grouped(names) for key, names in keys.items() if names}
        return (
            data
            | {key: value for key, value in {"when": self.when, "ops": self.ops}.items() if value}
            | self.example.keys
        )


class RuleFolder:
    def __init__(self, source_names: Iterable[str]) -> None:
        self._rows: dict[tuple[str, ...], list[Row]] = {}
        for name in source_names:
            self._rows.setdefault(numbering.outline(name), []).append(numbering.numbers(name))

    def fold(self, entries: Sequence[Entry]) -> list[Rule]:
        forms: dict[tuple[object, ...], list[Entry]] = {}
        for entry in entries:
            forms.setdefault(entry.form, []).append(entry)
        return _merged([rule for group in forms.values() for rule in self._rules(group)])

    def _rules(self, entries: Sequence[Entry]) -> Iterator[Rule]:
        """One rule, or else the rules for the parts into which some column of numbers divides them best."""
        if not entries[0].sources:
            yield from _listed(entries)
            return
        if rule := self._rule(entries):
            yield rule
            return
        divisions = []
        for column in range(len(entries[0].row)):
            parts: dict[int, list[Entry]] = {}
            for entry in entries:
                parts.setdefault(entry.row[column], []).append(entry)
            if len(parts) > 1:
                divisions.append(list(parts.values()))
        if not divisions:
            raise IrregularStackError
        for part in min(divisions, key=lambda parts: sum(1 if self._rule(part) else len(part) for part in parts)):
            yield from self._rules(part)

    def _rule(self, entries: Sequence[Entry]) -> Rule | None:
        model, rows = entries[0], [entry.row for entry in entries]
        unstacked, stacked = _places(model.sources), _places(model.targets)
        named = len(model.row) - len(unstacked) - len(stacked)
        terms = numbering.fit(rows, first=range(named, len(model.row)))
        if terms is None or any(term.offset or term.scale != 1 for term in terms[named:]):
            return None
        own = _terms_by_weight(model, terms)
        over = [term.capture for term in terms[named:]]
        sides = [
            (own[: len(model.sources)], over[: len(unstacked)]),
            (own[len(model.sources) :], over[len(unstacked) :]),
        ]
        used = [{term.capture for term in some if term.capture}.union(extra) for side, extra in sides for some in side]
        if any(found != used[0] for found in used):
            return None
        values = [numbering.captures(row, terms) or {} for row in rows]
        when = self._conditions(model, own[0], values)
        if when is None:
            return None
        patterns = [numbering.pattern(weight.name, some) for weight, some in zip(model.weights, own, strict=True)]
        unstacks: list[Op] = [
            {"unstack": {"over": name, "axis": axis}} for axis, name in zip(unstacked, over, strict=False)
        ]
        stacks: list[Op] = [
            {"stack": {"over": name, "axis": axis}} for axis, name in zip(stacked, over[len(unstacked) :], strict=True)
        ]
        is_renamed = (
            not model.ops and over[: len(unstacked)] == over[len(unstacked) :] and unstacked.keys() == stacked.keys()
        )
        ops = [] if is_renamed else [*reversed(unstacks), *model.ops, *stacks]
        return Rule(entries, patterns[: len(model.sources)], patterns[len(model.sources) :], ops, when, values)

    def _conditions(self, model: Entry, terms: Sequence[Term], values: Sequence[dict[str, int]]) -> list[str] | None:
        """What keeps a pattern from the other names that it fits; None if bounds cannot."""
        names = sorted({term.capture for term in terms if term.capture})
        wanted = {tuple(found[name] for name in names) for found in values}
        rows = self._rows[numbering.outline(model.sources[0].name)]
        fitting = (found for row in rows if (found := numbering.captures(row, terms)) is not None)
        matched = {tuple(found[name] for name in names) for found in fitting}
        when = []
        for place, name in enumerate(names):
            low, high = min(key[place] for key in wanted), max(key[place] for key in wanted)
            when += [f"{name} >= {low}"] * any(key[place] < low for key in matched)
            when += [f"{name} <= {high}"] * any(key[place] > high for key in matched)
            matched = {key for key in matched if low <= key[place] <= high}
        return when if matched == wanted else None


def dropped_subtrees(entries: Sequence[Entry], source_names: Iterable[str]) -> tuple[list[Rule], list[Entry]]:
    """A rule for each module of several layers that is dropped whole, and the entries that remain."""
    totals = Counter(prefix for name in source_names for prefix in _modules_of(name))
    beneath: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        if entry.action == "drop" and "same_as" not in entry.keys:
            for prefix in _modules_of(entry.sources[0].name):
                beneath.setdefault((prefix, entry.comment), []).append(entry)
    rules, covered = [], set[int]()
    for (prefix, _), members in beneath.items():
        if len(members) == totals[prefix] > 2 and id(members[0]) not in covered:
            rules.append(Rule(members, [escape(prefix) + "{rest...}"], [], [], [], [{}]))
            covered.update(map(id, members))
    return rules, [entry for entry in entries if id(entry) not in covered]


def _modules_of(name: str) -> list[str]:
    """The prefixes of a name, the shortest first, up to its first number: numbered modules are folded instead."""
    unnumbered = numbering.outline(name)[0]
    return [unnumbered[: dot.end()] for dot in re.finditer(r"\.", unnumbered) if dot.end() < len(name)]


class IrregularStackError(Exception):
    """The layers of a stack have no one rule."""


def _listed(entries: Sequence[Entry]) -> Iterator[Rule]:
    """With no source to take numbers from, a rule spells out its targets: `layers.{0..11}.bias`."""
    if any(weight.index for entry in entries for weight in entry.targets):
        raise IrregularStackError
    names = [escape(weight.name) for entry in entries for weight in entry.targets]
    for label, members in fold(names).items():
        is_one_range = not re.search(r",[0-9]+\.\.|\.\.[0-9]+,", label)
        yield Rule(entries, [], [label] if is_one_range else members, entries[0].ops, [], [{}])


def _places(side: Sequence[Weight]) -> dict[int, int]:
    """For each axis along which this side is stacked, the entry's place on it."""
    return {axis: place for weight in side[:1] for axis, place in enumerate(weight.index) if place is not None}


def _terms_by_weight(entry: Entry, terms: Sequence[Term]) -> list[list[Term]]:
    remaining = iter(terms)
    return [[next(remaining) for _ in numbering.numbers(weight.name)] for weight in entry.weights]


def _merged(rules: Sequence[Rule]) -> list[Rule]:
    """Makes one rule of those that do the same to names that differ in one segment: `norm.{weight,bias}`."""
    for segment in (-1, -2):
        if segment < -1 and len(rules) <= _FEW_RULES:
            break
        groups: dict[object, list[Rule]] = {}
        for place, rule in enumerate(rules):
            groups.setdefault(_likeness(rule, segment) or place, []).append(rule)
        rules = [joined(group) for group in groups.values()]
    return list(rules)


def _likeness(rule: Rule, segment: int) -> tuple[object, ...] | None:
    entry = rule.example
    sides = [_grouped(names) for names in (rule.sources, rule.targets) if names]
    if len(entry.sources) != 1 or len(entry.targets) > 1 or len(rule.sources) > 1 or (entry.is_guess and segment < -1):
        return None
    around = []
    for name in sides:
        segments = str(name).split(".")
        if len(segments) < -segment or not segments.pop(segment).replace("_", "").isalnum():
            return None
        around.append(tuple(segments))
    return (entry.action, entry.comment, *around, repr((rule.ops, rule.when, rule.values, entry.keys)))


def joined(rules: Sequence[Rule]) -> Rule:
    return replace(
        rules[0],
        sources=[name for rule in rules for name in rule.sources],
        targets=[name for rule in rules for name in rule.targets],
        members=[member for rule in rules for member in rule.members or [rule]],
    )


def _grouped(names: Sequence[str]) -> str | list[str]:
    """One pattern for several names, if they differ in one plain stretch: `attn.{q,k,v}_proj.weight`."""
    if len(names) == 1:
        return names[0]
    start = max(names[0].rfind(separator, 0, numbering.shared_length(names)) for separator in "./_") + 1
    ending = names[0][::-1][: numbering.shared_length([name[start:][::-1] for name in names])]
    ending = ending[: max(ending.rfind(separator) for separator in "./_") + 1][::-1]
    middles = [name[start : len(name) - len(ending)] for name in names]
    if all(middle.replace("_", "").replace(".", "").isalnum() and ".." not in middle for middle in middles):
        return f"{names[0][:start]}{{{','.join(middles)}}}{ending}"
    return list(names)
