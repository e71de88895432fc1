"""Restoring a step into a template of the state."""

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from weightport.core import trees
from weightport.core.errors import LoadError
from weightport.core.names import listing
from weightport.frameworks import Slot, Template
from weightport.tensors.casts import cast
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.training.capture import key_kinds, own_settings
from weightport.training.objects import Place, blanked, holders, joined
from weightport.training.saved import Saved, below, within
from weightport.transfer.load import load_into

_ABSENT = object()


@dataclass(frozen=True)
class Leniency:
    """The mismatches that the user allows."""

    missing: Sequence[str] = ()
    unused: Sequence[str] = ()
    cast: bool = False


def as_template(saved: Saved, like: Any, leniency: Leniency) -> Any:
    """`like` with the saved values. Nothing in it changes before every check has passed and every value is read."""
    template = Template(like)
    matcher = _Matcher(saved, leniency)
    openings = matcher.open_objects(template)
    inner = {name: matcher.match(Template(tree), name) for name, (tree, _) in openings.items()}
    outer = matcher.match(template, "", skipped=openings)
    matcher.finish()
    filled = {name: match.apply(saved) for name, match in inner.items()}
    outer.apply(saved)
    return template.put({name: close(filled[name]) for name, (_, close) in openings.items()})


@dataclass(frozen=True)
class _Match:
    template: Template
    tensors: dict[str, Tensor]
    values: dict[str, Any]

    def apply(self, saved: Saved) -> Any:
        if self.tensors:
            load_into(Checkpoint(self.tensors, origin=saved.checkpoint.origin), self.template, allow_missing="*")
        return self.template.put(self.values)


class _Matcher:
    """Hands the saved leaves out to the template's, and collects what does not fit."""

    def __init__(self, saved: Saved, leniency: Leniency) -> None:
        self._saved, self._leniency = saved, leniency
        self._left = saved.leaves()
        self._saved_count = len(self._left)
        self._faults: dict[str, list[str]] = {}

    def open_objects(self, template: Template) -> dict[str, tuple[Any, Callable[[Any], Any]]]:
        saved, openings = self._saved, {}
        for name, (value, holder) in holders(template).items():
            kind = holder.kind(value)
            if not any(within(leaf, name) is not None for leaf in self._left):
                continue  # It is reported as missing, like any other leaf.
            if kind is not None and saved.kinds.get(name, kind) != kind:
                self._fault(f"saved from {saved.kinds[name]}, but the template has {kind}", name)
                self._refuse()
            place = Place(name, template, saved.kinds, saved.subtree, saved.is_renamed)
            openings[name] = holder.open(value, below(saved.checkpoint, name).tree(lazy=True), place)
        for name in template.values:
            if self._is_empty_optimizer_state(name, template):
                tree = below(saved.checkpoint, name).tree(lazy=True)
                openings[name] = blanked(tree, lambda _: "torch"), lambda filled: filled
        return openings

    def _is_empty_optimizer_state(self, name: str, template: Template) -> bool:
        """The `state` of a fresh torch optimizer's `state_dict()`, where the user passes that."""
        path, node = template.leaves[name]
        is_fresh = path[-1:] == ("state",) and node.value == {} and name not in self._left
        holder = node.parent.value if is_fresh and node.parent else None
        return isinstance(holder, dict) and "param_groups" in holder

    def match(self, template: Template, prefix: str, skipped: Iterable[str] = ()) -> _Match:
        keys, tensors, values = key_kinds(template), {}, {}
        for name, slot in template.slots.items():
            if (tensor := self._tensor(joined(prefix, name), slot, keys.get(name))) is not None:
                tensors[name] = tensor
        for name in (template.values | own_settings(template)).keys() - set(skipped):
            value = self._value(joined(prefix, name), template, name)
            if value is not _ABSENT:
                values[name] = value
        return _Match(template, tensors, values)

    def _tensor(self, name: str, slot: Slot, key_kind: str | None) -> Tensor | None:
        tensor = self._left.pop(name, _ABSENT)
        if tensor is _ABSENT:
            self._missing(name)
            return None
        # `jit` and `eval_shape` turn Python's numbers into arrays.
        is_number = isinstance(tensor, int | float) and (slot.type.kind == "float" or isinstance(tensor, int))
        if is_number and not slot.shape:
            return cast(InMemory(tensor), slot.type, name)
        kind = self._saved.kinds.get(name, "")
        if not isinstance(tensor, Tensor):
            self._fault(f"saved as {type(tensor).__name__}, but the template has an array", name)
        elif (saved_key := kind if kind.startswith("key<") else None) != key_kind and not self._saved.is_renamed:
            self._fault(f"saved as {saved_key or tensor.type}, but the template has {key_kind or slot.type}", name)
        elif tensor.shape != slot.shape:
            self._fault(f"saved with the shape {list(tensor.shape)}, but the template has {list(slot.shape)}", name)
        elif tensor.type != slot.type and not self._leniency.cast:
            self._fault(f"saved as {tensor.type}, but the template has {slot.type} (cast=True converts)", name)
        else:
            return cast(tensor, slot.type, name)
        return None

    def _value(self, name: str, template: Template, leaf: str) -> Any:
        """What replaces a leaf that is no array; absent where the template's own stays."""
        like, is_empty = template.leaves[leaf][1].value, _is_empty(template.values.get(leaf))
        value = self._left.pop(name, _ABSENT)
        if value is _ABSENT and (like is None or type(like) in (list, dict)):
            value = self._grown(name)
        if value is _ABSENT:
            # A recipe renames only tensors, so what is around them may have moved.
            if not (self._saved.is_renamed and (is_empty or like is None or leaf in template.settings)):
                self._missing(name)
        elif isinstance(value, Tensor):
            if not value.shape and isinstance(like, int | float):
                return value.numpy().item()
            self._fault(f"saved as an array, but the template has {like!r}", name)
            return _ABSENT
        elif isinstance(like, enum.Enum | PurePath | frozenset) and value is not None:
            return type(like)(value)
        elif is_empty and _is_empty(value):
            return _ABSENT  # Such as optax's EmptyState, whose class only the template knows.
        elif is_empty and type(like) not in (list, dict):
            self._fault(f"saved as {type(value).__name__}, but the template has an empty {type(like).__name__}", name)
        return value

    def _grown(self, name: str) -> Any:
        """Plain data where the template has None or an empty list or dict, such as a history of losses."""
        value = self._saved.checkpoint.extras.get(name, _ABSENT)
        if value is not _ABSENT:
            for inner in trees.flatten(value):
                self._left.pop(joined(name, inner), None)
        return value

    def _missing(self, name: str) -> None:
        if not _matches(name, self._leniency.missing):
            self._fault("in the template, but not saved (allow_missing= keeps the template's)", name)

    def _fault(self, what: str, name: str) -> None:
        self._faults.setdefault(what, []).append(name)

    def finish(self) -> None:
        for name, leaf in self._left.items():
            is_ignored = name in self._saved.local or (self._saved.is_renamed and not isinstance(leaf, Tensor))
            if not is_ignored and not _matches(name, self._leniency.unused):
                self._fault("saved, but not in the template (subtree= or allow_unused= restores a part)", name)
        if self._faults:
            self._refuse()
        if len(self._left) == self._saved_count:
            raise LoadError(f"{self._saved.checkpoint.origin} has nothing that `like` names. Check `subtree`.")

    def _refuse(self) -> None:
        groups = [f"{what[0].upper()}{what[1:]}:\n{listing(sorted(names))}" for what, names in self._faults.items()]
        more = [f"And {len(groups) - 10:,} more kinds of mismatch."] * (len(groups) > 10)
        raise LoadError("\n".join([f"{self._saved.checkpoint.origin} does not fit `like`.", *groups[:10], *more]))


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) and not value
