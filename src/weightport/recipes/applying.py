"""Applying one stage of a recipe to named tensors, forwards or backwards."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from weightport.core.errors import RecipeError
from weightport.core.limits import MAX_TENSORS
from weightport.core.names import closest, listing
from weightport.recipes.context import Context, Environment
from weightport.recipes.matching import BoundRule, Names
from weightport.recipes.messages import citing
from weightport.recipes.ops.checked import agreed
from weightport.recipes.ops.fresh import Extra
from weightport.recipes.params import Params
from weightport.recipes.record import KEPT, Edit, Memo, Table, Undo
from weightport.recipes.renaming import restored
from weightport.recipes.rules import Rule
from weightport.recipes.stages import Stage
from weightport.recipes.templates import MAX_NAME_LENGTH, Template
from weightport.tensors.casts import Overflow
from weightport.tensors.tensor import Tensor

_KEPT = Memo()


@dataclass(slots=True)
class Made:
    """A tensor that a stage made, from these names of its source, by this rule (None: it was kept)."""

    tensor: Tensor
    sources: tuple[str, ...]
    rule: Rule | None = None
    memo: Memo = field(default_factory=lambda: _KEPT)


class Application:
    """One stage at work on one source. `run` fills `made`, `dropped`, `unused` and `left`."""

    def __init__(
        self,
        stage: Stage,
        source: Mapping[str, Tensor],
        params: Callable[[Mapping[str, Tensor]], Params],
        overflow: Overflow,
        undo: Undo | None,
    ) -> None:
        self.stage, self._undo = stage, undo
        self.made: dict[str, Made] = {}
        self.dropped: list[str] = []
        self.unused: list[str] = []
        self.left: list[Template] = []
        self._edits: dict[str, list[Edit]] = {}
        self._twins: dict[str, str] = {}
        self._losing: set[int] = set()
        self._old_names: dict[str, str] = {}
        self._tensors = self._renamed(source)
        self._waiting = set(self._tensors)
        with citing(stage.document.origin):
            self.environment = Environment(params(self._tensors), self._tensors, overflow)
        recalled = ((name, undo.memos.get(name)) for name in self._tensors) if undo else ()
        self._memos = {name: memo for name, memo in recalled if memo is not None}

    def _renamed(self, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
        where = self.stage.document.origin
        if len(longest := max(source, key=len, default="")) > MAX_NAME_LENGTH:
            raise RecipeError(f"{where}: the name {longest[:60]!r}... has more than {MAX_NAME_LENGTH:,} characters.")
        renaming = self.stage.renaming
        if self.stage.inverted or not renaming:
            return dict(source)
        with citing(where):
            for old in source:
                new, self._edits[new] = renaming.apply(old)
                if self._old_names.setdefault(new, old) != old:
                    raise RecipeError(
                        f"`strip` and `replace` turn both {self._old_names[new]!r} and {old!r} into {new!r}."
                    )
        return {new: source[old] for new, old in self._old_names.items()}

    def run(self, origin: str, may_leave: Callable[[str], bool]) -> None:
        matches, idle = self._match()
        self._settle_rest(origin, may_leave, idle)
        for bound, contexts in matches:
            if bound.rule.same_as:
                with citing(bound.rule.where):
                    self._guard_twins(bound, contexts)
        for bound, contexts in matches:
            with citing(bound.rule.where):
                self._apply(bound, contexts)
        if self.stage.inverted:
            self._restore()
        self._put_in_order()

    def _match(self) -> tuple[list[tuple[BoundRule, list[Context]]], list[BoundRule]]:
        """Each active rule with the tensors that it takes, and the rules that should have taken some."""
        names = Names(self._tensors)
        matches, idle = [], []
        for rule in self.stage.running_rules:
            with citing(rule.where):
                bound = BoundRule(rule, self.environment, self._memos)
                if not bound.is_active:
                    continue
                if rule.action == "leave":
                    self.left += [template for member in bound.templates(rule.source) for template in member]
                    continue
                contexts = bound.find(names, self._tensors if rule.action == "read" else self._waiting)
            if rule.action != "read":
                self._waiting.difference_update(name for context in contexts for (name,) in context.sources)
            matches.append((bound, contexts))
            if not contexts and not bound.is_optional:
                idle.append(bound)
        return matches, idle

    def _settle_rest(self, origin: str, may_leave: Callable[[str], bool], idle: list[BoundRule]) -> None:
        """Deal with what no rule took, and report it together with the rules that took nothing."""
        otherwise = self.stage.spec.otherwise
        stray: list[str] = []
        for name in filter(self._waiting.__contains__, self._tensors) if self._waiting else ():
            if otherwise == "keep":
                self.made[name] = Made(self._tensors[name], (name,))
            elif otherwise == "drop" and not self.stage.inverted:
                self._drop([name], KEPT)
            elif not isinstance(self._tensors[name], Extra):
                (self.unused if may_leave(name) or may_leave(self._old_names.get(name, name)) else stray).append(name)
        problems = [self._idle(bound, origin) for bound in idle[:5]]
        if idle[5:]:
            problems.append(f"{len(idle) - 5} more rules match nothing. Is this the right recipe for the source?")
        if stray:
            problems.append(
                f"{self.stage.document.origin}: no rule takes {len(stray):,} of the tensors in {origin}:\n"
                f"{listing(stray)}\nAdd a rule or a `drop` for them, or leave them out with allow_unused."
            )
        if problems:
            raise RecipeError("\n".join(problems))

    def _idle(self, bound: BoundRule, origin: str) -> str:
        rule = bound.rule
        near = closest(rule.source.text, self._waiting or self._tensors)
        conditions = f" where {' and '.join(condition.text for condition in rule.when)}" if rule.when else ""
        hint = f" The nearest name is {near!r}." if near else ""
        return (
            f"{rule.where}: {rule.source.text!r} matches nothing in {origin}{conditions}.{hint} "
            "Correct the rule, or mark it `optional: true`."
        )

    def _guard_twins(self, bound: BoundRule, contexts: list[Context]) -> None:
        """Have the tensor that stays check, as it is read, that the dropped one was its copy."""
        assert bound.rule.same_as is not None
        spellings = bound.templates(bound.rule.same_as)[0]
        for context in contexts:
            names = [template.render(context.captures) for template in spellings]
            twin = next(filter(self._tensors.__contains__, names), None)
            if twin is None:
                raise RecipeError(f"{context.name!r} is dropped as a copy of {names[0]!r}, which the source lacks.")
            advice = f"Dropping it ({bound.rule.where}) would lose trained weights; give it a rule of its own."
            self._tensors[twin] = agreed([self._tensors[twin], context.tensors[0]], [twin, context.name], advice)
            self._twins[context.name] = twin
            if twin in self.made:
                self.made[twin].tensor = self._tensors[twin]

    def _apply(self, bound: BoundRule, contexts: list[Context]) -> None:
        rule = bound.rule
        if rule.action == "drop" or (rule.action == "from" and rule.pipeline.initializes):
            self._drop([name for context in contexts for (name,) in context.sources], rule.index)
        if self._twins:
            for context in contexts:
                context.tensors = [self._tensors[name] for (name,) in context.sources]
        contexts = bound.run(contexts)
        if rule.action == "drop":
            return
        names_of, fresh = bound.namer(), rule.pipeline.initializes
        for context in contexts:
            for name, tensor, sources in zip(names_of(context), context.tensors, context.sources, strict=True):
                self._add(name, Made(tensor, () if fresh else sources, rule, context.memo))
        if len(self.made) > MAX_TENSORS:
            raise RecipeError(f"the recipe makes more than {MAX_TENSORS:,} tensors.")

    def _drop(self, names: list[str], rule: int) -> None:
        for name in names:
            if not isinstance(self._tensors[name], Extra):
                self.dropped.append(name)
                if name not in self._twins:
                    self._losing.add(rule)

    def _add(self, name: str, made: Made) -> None:
        if (other := self.made.setdefault(name, made)) is not made:
            first, second = (repr(one.sources[0]) if one.sources else "a new tensor" for one in (other, made))
            how = other.rule.where if other.rule else "kept as it is"
            raise RecipeError(f"both {first} ({how}) and {second} would be named {name!r}.")

    def _restore(self) -> None:
        """Bring back what the record knows: dropped copies, and names as they were before `strip` and `replace`."""
        where, lossy = self.stage.document.origin, self.environment.lossy
        losing = [rule for rule in self.stage.rules if rule.action == "drop"]
        if self._undo is not None:
            losing = [rule for rule in self.stage.rules if rule.index in self._undo.dropped]
        for rule in losing:
            lossy[f"{rule.where}: whatever was dropped as {rule.source.text!r} does not come back."] = None
        if self.stage.spec.otherwise == "drop" and (self._undo is None or KEPT in self._undo.dropped):
            lossy[f"{where}: whatever `otherwise: drop` took does not come back."] = None
        if self._undo is None:
            if self.stage.renaming:
                lossy[f"{where}: the source has no record of `strip` and `replace`, so they are not undone."] = None
            return
        made, self.made = self.made, {}
        made |= {name: made[twin] for name, twin in self._undo.twins.items() if twin in made}
        with citing(where):
            for name, one in made.items():
                self._add(restored(name, edits) if (edits := self._undo.edits.get(name)) else name, one)

    def _put_in_order(self) -> None:
        """Follow the order of the source, so that it is read from front to back, and use its own names."""
        positions = {name: position for position, name in enumerate(self._tensors)}
        places = {
            name: positions[made.sources[0]] if made.sources else len(positions) for name, made in self.made.items()
        }
        self.made = {name: self.made[name] for name in sorted(places, key=places.__getitem__)}
        if self._old_names:
            self.made = {
                name: Made(m.tensor, tuple(self._old(m.sources)), m.rule, m.memo) for name, m in self.made.items()
            }
            self.dropped, self.unused = self._old(self.dropped), self._old(self.unused)

    def _old(self, names: Iterable[str]) -> list[str]:
        return [self._old_names[name] for name in names]

    def undo(self) -> Undo:
        """What the inverse of this application will need."""
        memos = Table.of({name: made.memo for name, made in self.made.items()})
        edits = Table.of(self._edits) if any(self._edits.values()) else Table()
        return Undo(memos, edits, self._twins, sorted(self._losing))
