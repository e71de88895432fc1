"""Restoring a step into a template of the state."""

import enum
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NoReturn

from weightport.core import trees
from weightport.core.errors import LoadError
from weightport.core.names import listing
from weightport.frameworks import Slot, Template
from weightport.tensors.casts import cast
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.training.accessors import Restoration, accessors
from weightport.training.capture import key_kinds, own_settings
from weightport.training.growth import like_container, with_room_for
from weightport.training.leniency import Leniency
from weightport.training.saved import Saved, joined
from weightport.transfer.load import load_into

_ABSENT = object()
_SHOWN_FAULTS = 10


def restore_into(like: Any, saved: Saved, leniency: Leniency) -> Any:
    """`like` with the saved values. Nothing in it changes before every check has passed and every value is read."""
    template = with_room_for(saved, Template(like), leniency)
    matcher = _Matcher(saved, leniency)
    objects = matcher.restorations(template)
    inner = {name: matcher.match(Template(each.like), name) for name, each in objects.items()}
    outer = matcher.match(template, "", skipped=objects)
    matcher.require_complete()
    filled = {name: match.apply(saved) for name, match in inner.items()}
    state = outer.apply(saved)
    for name, each in objects.items():
        each.finish(filled[name])
    return state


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
        self._left = dict(saved.leaves)
        self._faults: dict[str, list[str]] = {}

    def restorations(self, template: Template) -> dict[str, Restoration]:
        """Of the objects that were saved. The others are reported as missing, like any other leaf."""
        saved, found = self._saved, {}
        for name, (_, value, accessor) in accessors(template).items():
            kind = accessor.kind(value)
            if kind is not None and saved.kinds.get(name, kind) != kind:
                self._fault(f"saved from {saved.kinds[name]}, but the template has {kind}", name)
                self._refuse()
            if saved.has(name):
                found[name] = accessor.restoration(value, name, template, saved)
        return found

    def match(self, template: Template, prefix: str, skipped: Collection[str] = ()) -> _Match:
        keys, tensors, values = key_kinds(template), {}, {}
        for name, slot in template.slots.items():
            if (tensor := self._tensor(joined(prefix, name), slot, keys.get(name))) is not None:
                tensors[name] = tensor
        for name in template.values | own_settings(template):
            if name not in skipped and (value := self._value(joined(prefix, name), template, name)) is not _ABSENT:
                values[name] = value
        return _Match(template, tensors, values)

    def _tensor(self, name: str, slot: Slot, key_kind: str | None) -> Tensor | None:
        tensor = self._left.pop(name, _ABSENT)
        if tensor is _ABSENT:
            self._missing(name)
        elif not isinstance(tensor, Tensor):
            # `jit` and `eval_shape` turn Python's numbers into arrays.
            if not slot.shape and isinstance(tensor, (int | float) if slot.type.kind == "float" else int):
                return cast(InMemory(tensor), slot.type, name)
            self._fault(f"saved as {type(tensor).__name__}, but the template has an array", name)
        elif (saved_key := self._saved.key_kind(name)) != key_kind and not self._saved.is_renamed:
            self._fault(f"saved as {saved_key or tensor.type}, but the template has {key_kind or slot.type}", name)
        elif tensor.shape != slot.shape:
            self._fault(f"saved with the shape {list(tensor.shape)}, but the template has {list(slot.shape)}", name)
        elif tensor.type == slot.type:
            return tensor
        elif self._leniency.cast:
            return cast(tensor, slot.type, name)
        else:
            self._fault(f"saved as {tensor.type}, but the template has {slot.type} (cast=True converts)", name)
        return None

    def _value(self, name: str, template: Template, leaf: str) -> Any:
        """What replaces a leaf that is no array; absent where the template's own stays."""
        like, is_empty = template.leaves[leaf][1].value, _is_empty(template.values.get(leaf))
        value = self._left.pop(name, _ABSENT)
        if value is _ABSENT and (like is None or isinstance(like, list | dict)):
            value = like_container(like, self._plain_data(name))
        if value is _ABSENT:
            # A recipe renames only tensors, so what is around them may have moved.
            if not (self._saved.is_renamed and (is_empty or like is None or leaf in template.settings)):
                self._missing(name)
        elif isinstance(value, Tensor):
            if not value.shape and isinstance(like, int | float):
                return value.numpy().item()
            self._fault(f"saved as an array, but the template has {like!r}", name)
        elif isinstance(like, enum.Enum | PurePath | frozenset | bytearray) and value is not None:
            return self._converted(name, value, type(like))
        elif is_empty and _is_empty(value):
            return _ABSENT  # Such as optax's EmptyState, whose class only the template knows.
        elif is_empty and not isinstance(like, list | dict):
            self._fault(f"saved as {type(value).__name__}, but the template has an empty {type(like).__name__}", name)
        return value

    def _plain_data(self, name: str) -> Any:
        """All that was saved below a name, if it has no array. Inside modules, nothing else can grow."""
        value = self._saved.checkpoint.extras.get(name, _ABSENT)
        if value is not _ABSENT:
            for inner in trees.flatten(value):
                self._left.pop(joined(name, inner), None)
        return value

    def _converted(self, name: str, value: Any, cls: Any) -> Any:
        try:
            return cls(value)
        except (TypeError, ValueError):
            self._fault(f"saved as {value!r}, which is no {cls.__name__} as the template's is", name)
            return _ABSENT

    def _missing(self, name: str) -> None:
        if not self._leniency.allows_missing(name):
            self._fault("in the template, but not saved (allow_missing= keeps the template's)", name)

    def _fault(self, what: str, name: str) -> None:
        self._faults.setdefault(what, []).append(name)

    def require_complete(self) -> None:
        for name, leaf in self._left.items():
            is_ignored = name in self._saved.local or (self._saved.is_renamed and not isinstance(leaf, Tensor))
            if not is_ignored and not self._leniency.allows_unused(name):
                self._fault("saved, but not in the template (subtree= or allow_unused= restores a part)", name)
        if self._faults:
            self._refuse()
        if len(self._left) == len(self._saved.leaves):
            raise LoadError(f"{self._saved.checkpoint.origin} has nothing that `like` names. Check `subtree`.")

    def _refuse(self) -> NoReturn:
        lines = [f"{self._saved.checkpoint.origin} does not fit `like`."]
        for what, names in list(self._faults.items())[:_SHOWN_FAULTS]:
            lines.append(f"{what[0].upper()}{what[1:]}:\n{listing(sorted(names))}")
        if len(self._faults) > _SHOWN_FAULTS:
            lines.append(f"And {len(self._faults) - _SHOWN_FAULTS:,} more kinds of mismatch.")
        raise LoadError("\n".join(lines))


def _is_empty(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) and not value
