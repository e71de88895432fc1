"""Writes findings as the recipe that a person would."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightport.core.errors import RecipeError
from weightport.inference.hints import Hints
from weightport.inference.layers.side import Side
from weightport.inference.matches.findings import Finding
from weightport.inference.matches.links import Link, zeros
from weightport.inference.matches.match import Match
from weightport.inference.writing import numbering
from weightport.inference.writing.folding import (
    Action,
    Entry,
    IrregularStackError,
    Rule,
    RuleFolder,
    dropped_subtrees,
    joined,
)
from weightport.recipes import Recipe, as_recipe
from weightport.recipes.patterns import escape
from weightport.tracing.traces import Weight

_NAME = "inferred"
_WRAPPERS = ("model", "module", "transformer", "_orig_mod")


@dataclass(frozen=True)
class Writer:
    source: Side
    target: Side
    hints: Hints
    contested: Collection[str]
    """The source tensors that may belong in the place of a guess."""
    idle: Collection[str] = ()
    """Those that the reference's run does not use."""

    def recipe(self, findings: Sequence[Finding], comment: str) -> Recipe:
        entries = list(self._with_whole_stacks(self._entries(findings)))
        entries += self._drops(entries)
        try:
            recipe = Recipe.from_data(self._document(entries, comment, spelt_out=False), _NAME)
            if self._does_as_told(recipe, entries):
                return recipe
        except (IrregularStackError, RecipeError):
            pass  # Some pattern reaches further than its numbers.
        return self._spelt_out(entries, comment)

    def _entries(self, findings: Sequence[Finding]) -> list[Entry]:
        entries: dict[object, Entry] = {}
        taken: set[Weight] = set()
        for finding in findings:
            for link in finding.match.links:
                others = [
                    self._entry(other, "from") for match in finding.alternatives for other in _counterpart(link, match)
                ]
                entry = self._entry(link, "from" if link.sources else "make" if link.ops else "leave")
                entry = replace(entry, comment=_describe(finding), is_guess=finding.is_guess, alternatives=others)
                key = (entry.sources, repr(entry.ops)) if entry.sources and len(link.targets) == 1 else id(link)
                if key in entries:  # Two targets get the same values.
                    tied = entries[key]
                    entries[key] = replace(
                        tied, targets=(*tied.targets, *entry.targets), is_guess=tied.is_guess or entry.is_guess
                    )
                else:
                    entries[key] = entry if taken.isdisjoint(entry.sources) else replace(entry, action="read")
                    taken.update(entry.sources if entries[key].action == "from" else ())
        return list(entries.values())

    def _with_whole_stacks(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        """A stack that gets nothing from the source is one entry. One that gets something has zeros for the rest."""
        supplied = {weight.name for entry in entries if entry.sources for weight in entry.targets}
        done = set()
        for entry in entries:
            weight = entry.targets[0]
            stack = self.target.tensors[weight.name]
            if entry.sources or not weight.index:
                yield entry
            elif weight.name in supplied:
                is_guess = entry.is_guess or entry.action == "leave"
                yield replace(entry, action="make", ops=zeros(weight.select(stack).shape), is_guess=is_guess)
            elif weight.name not in done:
                done.add(weight.name)
                yield replace(
                    entry, targets=(Weight(weight.name),), ops=entry.ops and zeros(stack.shape), alternatives=()
                )

    def _entry(self, link: Link, action: Action) -> Entry:
        sources = tuple(
            Weight(self.source.ties.get(part.weight.name, part.weight.name), part.weight.index) for part in link.sources
        )
        targets = [part.weight for part in link.targets]
        if len(targets) == 1:
            targets += [
                Weight(name, targets[0].index) for name, first in self.target.ties.items() if first == targets[0].name
            ]
        return Entry(action, sources, tuple(targets), link.ops)

    def _drops(self, entries: Sequence[Entry]) -> Iterator[Entry]:
        taken = {weight.name for entry in entries if entry.action == "from" for weight in entry.sources}
        read = {weight.name for entry in entries for weight in entry.sources}
        for name in self.source.tensors:
            if name in taken or name in self.hints.sources:
                continue
            drop = Entry("drop", (Weight(name),), comment="The target has no place for these.", keys={"optional": True})
            if name in self.source.random_state:
                yield replace(drop, comment="The state of a random generator.")
            elif twin := self.source.ties.get(name):
                yield replace(
                    drop, comment="A tied copy, which files often leave out.", keys={**drop.keys, "same_as": twin}
                )
            elif name in read:
                yield replace(drop, comment="Read above.")
            elif name in self.contested:
                yield replace(drop, comment="Guessed: it may belong in the place of another guess.", is_guess=True)
            else:
                yield replace(drop, comment="The reference's run does not use these.") if name in self.idle else drop

    def _document(self, entries: Sequence[Entry], comment: str, *, spelt_out: bool) -> dict[str, Any]:
        head = self.hints.head if self.hints.rules else self._strip()
        rename = as_recipe(head).stages[0].renaming.apply
        names = {name: rename(name)[0] for name in self.source.tensors}
        entries = [_renamed(entry, names) for entry in entries]
        folder = RuleFolder(names.values())
        if spelt_out:
            rules = [_literal(entry) for entry in entries]
        else:
            subtrees, entries = dropped_subtrees(entries, names.values())
            rules = [*folder.fold(entries), *subtrees]
        return {"comment": comment, **head, "rules": [*self.hints.rules, *_commented(rules)]}

    def _strip(self) -> dict[str, Any]:
        """A prefix that most names have, and that a file of the same model may not."""
        names = list(self.source.tensors)
        prefixes = Counter(name.partition(".")[0] for name in names if "." in name)
        for prefix, count in prefixes.most_common(1):
            stripped = {name.removeprefix(f"{prefix}.") for name in names}
            is_wrapper = prefix in _WRAPPERS or (len(prefixes) > 1 and count > 0.9 * len(names))
            if (
                is_wrapper
                and len(stripped) == len(names)
                and not any(name.partition(".")[0].isdigit() for name in stripped)
            ):
                return {"strip": [f"{prefix}."]}
        return {}

    def _does_as_told(self, recipe: Recipe, entries: Sequence[Entry]) -> bool:
        plan = recipe.plan(self.source.tensors)
        expected: dict[str, set[str]] = {}
        for entry in entries:
            for target in entry.targets if entry.action != "leave" else ():
                expected.setdefault(target.name, set()).update(source.name for source in entry.sources)
        made = {name: set(sources) for name, sources in plan.sources.items() if name not in self.hints.tensors}
        return made == expected and all(plan.checkpoint[name].shape == self.target.tensors[name].shape for name in made)

    def _spelt_out(self, entries: Sequence[Entry], comment: str) -> Recipe:
        """A rule for each tensor, with steps before and after that take stacks apart and put them together."""
        unstack = _stack_rules([weight for entry in entries for weight in entry.sources], "unstack")
        stack = _stack_rules([weight for entry in entries for weight in entry.targets], "stack")
        flat = [
            replace(entry, sources=_flat(entry.sources), targets=_flat(entry.targets), alternatives=())
            for entry in entries
        ]
        middle = self._document(flat, comment, spelt_out=True) | ({"otherwise": "drop"} if unstack else {})
        documents = [{"rules": unstack, "otherwise": "keep"}, middle, {"rules": stack, "otherwise": "keep"}]
        return as_recipe([Recipe.from_data(document, _NAME) for document in documents if document["rules"]])


def _counterpart(link: Link, other: Match) -> Iterator[Link]:
    """The link of another match that writes the same tensor from something else."""
    return (found for found in other.links if link.targets[0] in found.targets and found != link and found.sources)


def _describe(finding: Finding) -> str:
    match, wiring = finding.match, finding.match.wiring
    notes = {
        "The model keeps its own values.": match.special == "leave",
        "The source has no such bias.": match.special == "zeros",
        "One side stores the pieces head by head.": wiring.source_heads * wiring.target_heads > wiring.stack,
        "Each matrix of the stack has its own pieces.": wiring.stack > 1,
        "Rotary pairs are in another order.": wiring.pairs and wiring.axis == match.sources[0].output_axis,
        "Its input is flattened in another order.": wiring.pairs and wiring.axis != match.sources[0].output_axis,
        "A BatchNorm is folded in.": any(source.folded_norm for source in match.sources),
        "One side multiplies by 1 + weight.": match.shift,
    }
    return "\n".join([*(note for note, applies in notes.items() if applies), finding.evidence])


def _renamed(entry: Entry, names: Mapping[str, str]) -> Entry:
    sources = tuple(Weight(names.get(weight.name, weight.name), weight.index) for weight in entry.sources)
    twin = {"same_as": escape(names[entry.keys["same_as"]])} if "same_as" in entry.keys else {}
    return replace(
        entry,
        sources=sources,
        keys=entry.keys | twin,
        alternatives=[_renamed(other, names) for other in entry.alternatives],
    )


def _literal(entry: Entry) -> Rule:
    sources, targets = ([escape(weight.name) for weight in side] for side in (entry.sources, entry.targets))
    return Rule([entry], sources, targets, entry.ops, [], [{}])


def _commented(rules: Sequence[Rule]) -> Iterator[dict[str, Any]]:
    """The rules as data. A comment stands for the rules after it too, until the next."""
    previous = None
    for rule in rules:
        entry = rule.example
        lines = [entry.comment] if entry.comment != previous or entry.is_guess else []
        hints = [json.dumps(hint.written()) for hint in _hints(rule)]
        if hints:
            lines += [
                "If it is wrong, one of these rules, given as a hint, may be right:",
                *(f"  {hint}" for hint in hints),
            ]
        previous = entry.comment
        yield rule.written() | {"comment": "\n".join(lines)} | ({"guessed": True} if entry.is_guess else {})


def _hints(rule: Rule) -> Iterator[Rule]:
    members = [[_hint(member, other) for other in member.entries[0].alternatives] for member in rule.members or [rule]]
    for alike in zip(*members, strict=False):
        is_one_rule = all(hint.ops == alike[0].ops and len(hint.sources) == len(hint.targets) == 1 for hint in alike)
        yield joined(alike) if is_one_rule else alike[0]


def _hint(rule: Rule, other: Entry) -> Rule:
    """An alternative for the rule's first entry, as a rule for all of them: its names get the same captures."""
    entry = rule.entries[0]
    if not entry.sources:
        return _literal(other)
    known = {
        weight.name: pattern for weight, pattern in zip(entry.weights, (*rule.sources, *rule.targets), strict=True)
    }

    def pattern(weight: Weight, models: Collection[Weight]) -> str:
        return known.get(weight.name) or numbering.pattern_like(
            weight.name, [(model.name, known[model.name]) for model in models]
        )

    before = [op for op in rule.ops if "unstack" in op]
    after = [op for op in rule.ops if isinstance(op, dict) and "stack" in op]
    sources = [pattern(weight, entry.sources) for weight in other.sources]
    targets = [pattern(weight, entry.targets) for weight in other.targets]
    stacked = {stacking["over"] for op in (*before, *after) if isinstance(op, dict) for stacking in op.values()}
    # A capture that some of the names lack can stand only for the number that it has in the first entry.
    shared = stacked | set.intersection(*map(numbering.captures_in, (*sources, *targets)))
    fixed = {capture: value for capture, value in rule.values[0].items() if capture not in shared}
    sources, targets = ([numbering.filled(name, fixed) for name in side] for side in (sources, targets))
    when = [condition for condition in rule.when if condition.split()[0] in shared]
    return Rule([other], sources, targets, [*before, *other.ops, *after], when, rule.values)


def _flat(weights: Sequence[Weight]) -> tuple[Weight, ...]:
    return tuple(
        Weight(weight.name + "".join(f"@{place}" for place in weight.index if place is not None)) for weight in weights
    )


def _stack_rules(weights: Sequence[Weight], op: str) -> list[dict[str, Any]]:
    rules = []
    for name, index in {weight.name: weight.index for weight in weights if weight.index}.items():
        axes = [axis for axis, place in enumerate(index) if place is not None]
        sliced = escape(name) + "".join(f"@{{at{axis}}}" for axis in axes)
        ops = [{op: {"over": f"at{axis}", "axis": axis}} for axis in axes]
        rules.append(
            {"from": sliced, "to": escape(name), "ops": ops}
            if op == "stack"
            else {"from": escape(name), "to": sliced, "ops": ops[::-1]}
        )
    return rules
