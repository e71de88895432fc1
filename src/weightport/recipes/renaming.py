"""`strip` and `replace`: changes to whole segments of every name, made before the rules see it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from weightport.core.errors import RecipeError
from weightport.recipes.record import Edit
from weightport.recipes.templates import MAX_NAME_LENGTH


@dataclass(frozen=True)
class Renaming:
    prefixes: list[list[str]]
    replacements: list[tuple[list[str], list[str]]]

    @classmethod
    def parse(cls, prefixes: Sequence[str], replace: Mapping[str, str | None]) -> "Renaming":
        return cls(
            [*filter(None, map(_segments, prefixes))],
            [(_segments(old), _segments(new or "")) for old, new in replace.items()],
        )

    def __bool__(self) -> bool:
        return bool(self.prefixes or self.replacements)

    def may_change(self, names: Iterable[str]) -> bool:
        text = "\n".join(names) if self else ""
        return any(".".join(old) in text for old in (*self.prefixes, *(old for old, _ in self.replacements)))

    def apply(self, name: str) -> tuple[str, list[Edit]]:
        """The new name, and the edits that lead to it. Each prefix goes at most once, in whatever order they come."""
        segments, edits = name.split("."), []
        waiting = list(self.prefixes)
        while prefix := next((p for p in waiting if segments[: len(p)] == p and len(segments) > len(p)), None):
            waiting.remove(prefix)
            del segments[: len(prefix)]
            edits.append((0, 0, prefix))
        for old, new in self.replacements:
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
        return ".".join(segments), edits


def restored(name: str, edits: Sequence[Edit]) -> str:
    """A name as it was before these edits."""
    segments = name.split(".") if name else []
    for position, count, old in reversed(edits):
        segments[position : position + count] = old
    return ".".join(segments)


def _segments(text: str) -> list[str]:
    text = text.strip(".")
    return text.split(".") if text else []
