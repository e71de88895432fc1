"""What an output keeps about the recipes that made it, so that they can be undone and are not applied twice."""

import base64
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from weightport.core.errors import FormatError
from weightport.recipes.spec import Value
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.records import RECIPE_KEY

KEPT = -1

_VERSION = 1
_MAX_RECORD_BYTES = 32_000  # An npz keeps all its metadata in a zip comment of 64 kB.
_MAX_UNPACKED_BYTES = 8_000_000
_NUMBER = re.compile("[0-9]+")
_ZEROED = bytes.maketrans(b"123456789", b"000000000")

T = TypeVar("T")
Edit = tuple[int, int, list[str]]  # At this position, this many segments stand for those.


class Memo(Struct, frozen=True, omit_defaults=True):
    """How a tensor was made. Most tensors of a rule share one."""

    rule: int = KEPT
    spelling: list[int] = []
    """Which alternative each member of the group had; empty for the first of all."""
    captures: dict[str, int | str] = {}
    """Those that the new name does not hold."""
    notes: dict[int, Any] = {}
    """What each op noted for its inverse."""
    stacked: dict[str, list["Memo"]] = {}
    """The memos of the tensors that were stacked over a capture, if they differ."""


class Table(Struct, Generic[T], array_like=True):
    """A value for each name, in little room. Names that differ only in numbers share an entry.

    The entry lists the positions of the numbers that the value depends on (usually none), and the values by those.
    """

    entries: dict[str, tuple[list[int], dict[str, T]]] = {}

    @classmethod
    def of(cls, values: Mapping[str, T]) -> "Table[T]":
        return cls({outline: _entry(names, values) for outline, names in _by_outline(values).items()})

    def recall(self, names: Iterable[str]) -> dict[str, T]:
        """The values of those names that the table knows."""
        known: dict[str, T] = {}
        for outline, group in _by_outline(names).items() if self.entries else ():
            columns, values = self.entries.get(outline, ([], {}))
            keys = _keys(_numbers(group), columns) if columns else [""] * len(group)
            known |= {name: values[key] for name, key in zip(group, keys, strict=False) if key in values}
        return known


def _by_outline(names: Iterable[str]) -> dict[str, list[str]]:
    """Names in groups that differ only in their numbers."""
    # Zeroing digits is several times quicker than the regex, which then runs once for each group.
    alike: dict[bytes, list[str]] = defaultdict(list)
    for name in names:
        alike[name.encode("utf-8", "surrogatepass").translate(_ZEROED)].append(name)
    groups: dict[str, list[str]] = {}
    for group in alike.values():
        groups.setdefault(_NUMBER.sub("0", group[0]), []).extend(group)
    return groups


def _numbers(names: list[str]) -> list[list[str]]:
    """For names of one outline: the first number of each, the second of each, and so on."""
    numbers = _NUMBER.findall(" ".join(names))
    count = len(numbers) // len(names)
    return [numbers[column::count] for column in range(count)]


def _keys(numbers: list[list[str]], columns: list[int]) -> list[str]:
    return [*map(",".join, zip(*(numbers[column] for column in columns if 0 <= column < len(numbers)), strict=True))]


def _entry(names: list[str], by_name: Mapping[str, T]) -> tuple[list[int], dict[str, T]]:
    values = [by_name[name] for name in names]
    if values.count(values[0]) == len(values):
        return [], {"": values[0]}
    numbers = _numbers(names)
    columns = list(range(len(numbers)))
    for column in columns[:8]:
        fewer = [other for other in columns if other != column]
        keys = _keys(numbers, fewer)
        if [*map(dict(zip(keys, values, strict=False)).get, keys)] == values:
            columns = fewer
    return columns, dict(zip(_keys(numbers, columns), values, strict=True))


class Undo(Struct, omit_defaults=True):
    """What the inverse cannot learn from the recipe."""

    memos: Table[Memo] = msgspec.field(default_factory=Table)
    edits: Table[list[Edit]] = msgspec.field(default_factory=Table)
    """What `strip` and `replace` did to each name."""
    twins: dict[str, str] = {}
    """The tensors that were dropped as copies of others."""
    dropped: list[int] = []
    """The rules that dropped any other."""

    def pack(self) -> str | None:
        data = msgspec.json.encode(self)
        return base64.b64encode(zlib.compress(data)).decode() if len(data) < _MAX_UNPACKED_BYTES else None


class Step(Struct, omit_defaults=True):
    """One recipe that was applied."""

    recipe: str
    digest: str
    inverse: bool = False
    params: dict[str, Value] = {}
    replaced: dict[str, str] = {}
    """The metadata that the step took away."""
    undo: str | None = None

    def unpack(self, origin: str) -> Undo | None:
        if self.undo is None:
            return None
        try:
            data = zlib.decompressobj().decompress(base64.b64decode(self.undo), _MAX_UNPACKED_BYTES)
            return msgspec.json.decode(data, type=Undo)
        except (ValueError, zlib.error, msgspec.DecodeError, RecursionError) as error:
            raise _damaged(origin) from error


class _Record(Struct):
    version: int
    steps: Any = None


def read_steps(source: Checkpoint) -> list[Step]:
    if RECIPE_KEY not in source.metadata:
        return []
    try:
        record = msgspec.json.decode(source.metadata[RECIPE_KEY], type=_Record)
        if record.version > _VERSION:
            raise FormatError(f"{source.origin} was converted by a newer weightport. Upgrade to apply a recipe to it.")
        return msgspec.convert(record.steps, list[Step])
    except (msgspec.DecodeError, RecursionError) as error:
        raise _damaged(source.origin) from error


def encode_steps(steps: Sequence[Step]) -> str:
    """The record as text. Where room runs out, the largest details go first; an inverse then says so."""
    steps = list(steps)
    while True:
        text = msgspec.json.encode(_Record(_VERSION, steps)).decode()
        largest = max(range(len(steps)), key=lambda index: len(steps[index].undo or ""))
        if len(text) <= _MAX_RECORD_BYTES or not steps[largest].undo:
            return text
        steps[largest] = msgspec.structs.replace(steps[largest], undo=None)


def _damaged(origin: str) -> FormatError:
    return FormatError(f"{origin} is damaged: its {RECIPE_KEY} metadata is malformed.")
