"""`strip` and `replace`: changes to whole segments of every name, made before the rules see it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from msgspec import Struct

from weightport.core.errors import RecipeError
from weightport.recipes.record import Edit
from weightport.recipes.templates import MAX_NAME_LENGTH


class Renaming(Struct, frozen=True):
    prefixes: list[str]
    """Each with its separator: a dot, unless it ends with another, as `model/` does."""
    replacements: list[tuple[list[str], list[str]]]

    @classmethod
    def parse(cls, prefixes: Sequence[str], replace: Mapping[str, str | None]) -> "Renaming":
        return cls(
            [text + "." * text[-1].isalnum() for prefix in prefixes if (text := prefix.lstrip("."))],
            [(_segments(old), _segments(new or "")) for old, new in replace.items()],
        )

    def __bool__(self) -> bool:
        return bool(self.prefixes or self.replacements)

    def may_change(self, names: Iterable[str]) -> bool:
        text = "\n".join(names) if self else ""
        return any(old in text for old in (*self.prefixes, *(".".join(old) for old, _ in self.replacements)))

    def apply(self, name: str) -> tuple[str, list[Edit]]:
        """The new name, and the edits that lead to it."""
        edits: list[Edit] = []
        name = _stripped(name, self.prefixes, edits)
        return _replaced(name, self.replacements, edits) if self.replacements else name, edits


def _stripped(name: str, prefixes: list[str], edits: list[Edit]) -> str:
    """Each prefix goes at most once, in whatever order they come."""
    for position, prefix in enumerate(prefixes):
        if name.startswith(prefix) and name != prefix:
            rest = name.removeprefix(prefix)
            edits.append(_prefix_edit(prefix, "" if prefix.endswith(".") else rest.partition(".")[0]))
            return _stripped(rest, prefixes[:position] + prefixes[position + 1 :], edits)
    return name


@lru_cache(maxsize=64)  # So that names share their edits.
def _prefix_edit(prefix: str, joined_to: str) -> Edit:
    """`joined_to` is the rest of the segment that a prefix such as `model/` ends in."""
    *whole, part = prefix.split(".")
    return (0, 1, [*whole, part + joined_to]) if part else (0, 0, whole)


def _replaced(name: str, replacements: list[tuple[list[str], list[str]]], edits: list[Edit]) -> str:
    segments = name.split(".")
    for old, new in replacements:
        position = 0
        while old[0] in segments[position:]:
            position = segments.index(old[0], position)
            if segments[position : position + len(old)] != old:
                position += 1
                continue
            segments[position : position + len(old)] = new
            edits.append((position, len(new), old))
            position += len(new)
            if len(segments) > MAX_NAME_LENGTH:
                raise RecipeError(f"`replace` makes {name!r} longer than {MAX_NAME_LENGTH:,} characters.")
    return ".".join(segments)


def restored(name: str, edits: Sequence[Edit]) -> str:
    """A name as it was before these edits."""
    segments = name.split(".") if name else []
    for position, count, old in reversed(edits):
        segments[position : position + count] = old
    return ".".join(segments)


def _segments(text: str) -> list[str]:
    text = text.strip(".")
    return text.split(".") if text else []
