"""What differs between running a stage forwards and backwards."""

from collections.abc import Callable, Mapping

from weightport.core.errors import RecipeError
from weightport.recipes.context import Context
from weightport.recipes.messages import citing
from weightport.recipes.planning.applying import Application, ParamsFor
from weightport.recipes.planning.matching import BoundRule, Names
from weightport.recipes.record import KEPT, Edit, Table, Undo
from weightport.recipes.renaming import restored
from weightport.recipes.stages import Stage
from weightport.tensors.casts import Overflow
from weightport.tensors.tensor import Tensor


class Forward(Application):
    """Renames before the rules, and keeps what the inverse will need."""

    def __init__(self, stage: Stage, source: Mapping[str, Tensor], params: ParamsFor, overflow: Overflow) -> None:
        self._old_names: dict[str, str] = {}
        self._edits: dict[str, list[Edit]] = {}
        if stage.renaming.may_change(source):
            with citing(stage.document.origin):
                source = self._renamed(stage, source)
        super().__init__(stage, source, params, overflow)

    def _renamed(self, stage: Stage, source: Mapping[str, Tensor]) -> dict[str, Tensor]:
        renaming = stage.renaming
        for old in source:
            new, self._edits[new] = renaming.apply(old)
            if (other := self._old_names.setdefault(new, old)) != old:
                raise RecipeError(f"`strip` and `replace` turn both {other!r} and {old!r} into {new!r}.")
        return {new: source[old] for new, old in self._old_names.items()}

    def run(self, origin: str, may_leave: Callable[[str], bool]) -> None:
        super().run(origin, lambda name: may_leave(self._old_names.get(name, name)) or may_leave(name))
        if self._old_names:
            old = self._old_names.__getitem__
            self.dropped, self.unused = [*map(old, self.dropped)], [*map(old, self.unused)]
            for made in self.made.values():
                made.sources = tuple(map(old, made.sources))

    def undo(self) -> Undo:
        memos = Table.of({name: made.memo for name, made in self.made.items()})
        return Undo(memos, Table.of(self._edits), self._twins, sorted(self._losing))


class Recorded(Application):
    """Runs backwards along the record: it names the rule for each tensor, the dropped copies and the old names."""

    def __init__(
        self, stage: Stage, source: Mapping[str, Tensor], params: ParamsFor, overflow: Overflow, undo: Undo
    ) -> None:
        super().__init__(stage, source, params, overflow)
        self._undo, self._memos = undo, undo.memos.recall(source)

    def run(self, origin: str, may_leave: Callable[[str], bool]) -> None:
        super().run(origin, may_leave)
        _admit_drops(self, self._undo.dropped)
        made, self.made = self.made, {}
        made |= {name: made[twin] for name, twin in self._undo.twins.items() if twin in made}
        edits = self._undo.edits.recall(made)
        with citing(self.stage.document.origin):
            self._add((restored(name, edits[name]) if name in edits else name, one) for name, one in made.items())


class Unrecorded(Application):
    """Runs backwards on the recipe alone, and says what it has to assume."""

    def __init__(self, stage: Stage, source: Mapping[str, Tensor], params: ParamsFor, overflow: Overflow) -> None:
        super().__init__(stage, source, params, overflow)
        self._claims: dict[str, tuple[BoundRule, int]] = {}

    def run(self, origin: str, may_leave: Callable[[str], bool]) -> None:
        super().run(origin, may_leave)
        stage, where = self.stage, self.stage.document.origin
        dropping = [rule.index for rule in stage.rules if rule.action == "drop"]
        _admit_drops(self, dropping + [KEPT] * (stage.spec.otherwise == "drop"))
        if stage.renaming:
            self.environment.admit(where, "the source has no record of `strip` and `replace`, so they are not undone")
        if stage.spec.otherwise == "keep" and any(made.rule for made in self.made.values()):
            self.environment.admit(where, "with no record, a kept tensor whose name fits a rule is taken for its work")

    def _find(self, bound: BoundRule, names: Names) -> list[Context]:
        contexts = super()._find(bound, names)
        if bound.rule.target is not None:
            precisions = bound.precisions(names, bound.rule.source)
            for name in precisions.keys() & self._claims.keys():
                earlier, precision = self._claims[name]
                if precisions[name] >= precision and bound.filters == earlier.filters:
                    self._doubt(name, earlier, bound)
            self._claims |= {name: (bound, precisions[name]) for context in contexts for (name,) in context.sources}
        return contexts

    def _doubt(self, name: str, earlier: BoundRule, later: BoundRule) -> None:
        """Two rules fit a name equally well. A wrong name shows when it is loaded, but a wrong layout does not."""
        if earlier.rule.pipeline != later.rule.pipeline:
            raise RecipeError(
                f"this rule and the one at {earlier.rule.where} could both have written {name!r}, and the source has "
                "no record of which did. Tell them apart in `to`, or with `when`."
            )
        self.environment.admit(later.rule.where, f"what this rule may have written is credited to {earlier.rule.where}")


def _admit_drops(application: Application, indices: list[int]) -> None:
    stage, admit = application.stage, application.environment.admit
    for rule in stage.rules:
        if rule.index in indices:
            admit(rule.where, f"whatever was dropped as {rule.source.text!r} does not come back")
    if KEPT in indices:
        admit(stage.document.origin, "whatever `otherwise: drop` took does not come back")
