"""Applying one stage of a recipe to named tensors."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count

from msgspec import Struct

from weightport.core.errors import RecipeError
from weightport.core.limits import MAX_TENSORS
from weightport.recipes.context import Context, Environment
from weightport.recipes.messages import citing
from weightport.recipes.ops.checked import agreed
from weightport.recipes.ops.fresh import Extra
from weightport.recipes.params import Params
from weightport.recipes.planning.complaints import mismatch
from weightport.recipes.planning.completeness import Matches, check_lists, check_uniform
from weightport.recipes.planning.matching import BoundRule, Names
from weightport.recipes.record import KEPT, Memo
from weightport.recipes.rules import Rule
from weightport.recipes.spec import listed
from weightport.recipes.stages import Stage
from weightport.recipes.templates import MAX_NAME_LENGTH, Template
from weightport.tensors.casts import Overflow
from weightport.tensors.tensor import Tensor

ParamsFor = Callable[[Mapping[str, Tensor]], Params]

_KEPT = Memo()
_BATCH = 1024


class Made(Struct, gc=False):
    """A tensor that a stage made, from these names of its source, by this rule (None: it was kept)."""

    tensor: Tensor
    sources: tuple[str, ...]
    rule: Rule | None
    memo: Memo


class Application:
    """One stage at work on one source. `run` fills `made`, `dropped`, `unused` and `left`."""

    def __init__(self, stage: Stage, source: Mapping[str, Tensor], params: ParamsFor, overflow: Overflow) -> None:
        self.stage = stage
        self.made: dict[str, Made] = {}
        self.dropped: list[str] = []
        self.unused: list[str] = []
        self.left: list[Template] = []
        self._tensors, self._waiting = dict(source), set(source)
        self._memos: Mapping[str, Memo] = {}
        self._twins: dict[str, str] = {}
        self._losing: set[int] = set()
        with citing(stage.document.origin):
            if len(longest := max(source, key=len, default="")) > MAX_NAME_LENGTH:
                raise RecipeError(f"the name {longest[:60]!r}... has more than {MAX_NAME_LENGTH:,} characters.")
            self.environment = Environment(params(self._tensors), self._tensors, overflow)

    def run(self, origin: str, may_leave: Callable[[str], bool]) -> None:
        matches, idle = self._match()
        self._settle_rest(origin, may_leave, idle)
        for capture in listed(self.stage.spec.uniform):
            check_uniform(matches, capture)
        with citing(self.stage.document.origin):
            check_lists(matches, self.environment.params)
        for bound, contexts in matches:
            if bound.rule.same_as:
                with citing(bound.rule.where):
                    self._guard_twins(bound, contexts)
        for bound, contexts in matches:
            with citing(bound.rule.where):
                for batch in _batches(contexts, whole=bool(bound.rule.pipeline.stacks)):
                    self._apply(bound, batch)
        self._put_in_order()

    def _match(self) -> tuple[Matches, list[BoundRule]]:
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
                contexts = self._find(bound, names)
            matches.append((bound, contexts))
            if not contexts and not bound.is_optional:
                idle.append(bound)
        return matches, idle

    def _find(self, bound: BoundRule, names: Names) -> list[Context]:
        if bound.rule.action == "read":
            return bound.find(names, self._tensors)
        contexts = bound.find(names, self._waiting)
        self._waiting.difference_update([name for context in contexts for (name,) in context.sources])
        return contexts

    def _settle_rest(self, origin: str, may_leave: Callable[[str], bool], idle: list[BoundRule]) -> None:
        """Deal with what no rule took, and report it together with the rules that took nothing."""
        otherwise = self.stage.spec.otherwise
        stray: list[str] = []
        for name in filter(self._waiting.__contains__, self._tensors) if self._waiting else ():
            if otherwise == "keep":
                self.made[name] = Made(self._tensors[name], (name,), None, _KEPT)
            elif otherwise == "drop" and not self.stage.inverted:
                self._drop([name], KEPT)
            elif not isinstance(self._tensors[name], Extra):
                (self.unused if may_leave(name) else stray).append(name)
        if idle or stray:
            raise mismatch(self.stage, idle, stray, self._tensors, origin)

    def _guard_twins(self, bound: BoundRule, contexts: list[Context]) -> None:
        """Have the tensor that stays check, as it is read, that the dropped one was its copy."""
        assert bound.rule.same_as is not None
        spellings = bound.templates(bound.rule.same_as)[0]
        for context in contexts:
            names = [template.render([context.captures])[0] for template in spellings]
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
        names, fresh = bound.target_names(contexts), rule.pipeline.initializes
        made, memo = [], _KEPT
        for context in contexts:
            if context.memo != memo:  # Neighbours mostly have equal memos, and then share one.
                memo = context.memo
            for member, tensor in enumerate(context.tensors):
                made.append(Made(tensor, () if fresh else context.sources[member], rule, memo))
        self._add(zip(names, made, strict=True))
        if len(self.made) > MAX_TENSORS:
            raise RecipeError(f"the recipe makes more than {MAX_TENSORS:,} tensors.")

    def _drop(self, names: list[str], rule: int) -> None:
        for name in names:
            if not isinstance(self._tensors[name], Extra):
                self.dropped.append(name)
                if name not in self._twins:
                    self._losing.add(rule)

    def _add(self, named: Iterable[tuple[str, Made]]) -> None:
        for name, made in named:
            if (other := self.made.setdefault(name, made)) is not made:
                first, second = (repr(one.sources[0]) if one.sources else "a new tensor" for one in (other, made))
                how = other.rule.where if other.rule else "kept as it is"
                lacking = min(made.memo.captures, default="") if other.rule is made.rule else ""
                advice = f" Use {{{lacking}}} in `to`, or `stack` over it." if lacking else ""
                raise RecipeError(f"both {first} ({how}) and {second} would be named {name!r}.{advice}")

    def _put_in_order(self) -> None:
        """Follow the order of the source, so that it is read from front to back. New tensors come last."""
        positions = dict(zip(self._tensors, count()))
        places = [positions[made.sources[0]] if made.sources else len(positions) for made in self.made.values()]
        if places != sorted(places):
            items = list(self.made.items())
            self.made = dict(map(items.__getitem__, sorted(range(len(items)), key=places.__getitem__)))


def _batches(contexts: list[Context], whole: bool) -> Iterator[list[Context]]:
    """Empty the list a batch at a time, so that results take the memory of the matches that they come from."""
    size = len(contexts) if whole else _BATCH
    while batch := contexts[:size]:
        del contexts[:size]
        yield batch
