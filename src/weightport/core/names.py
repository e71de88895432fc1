"""Tensor names as people read them: ordered, folded, and safe to print."""

import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"((?<![0-9])[0-9]{1,18}(?![0-9]))")


def natural_key(name: str) -> list[str | int]:
    """A sort key that puts `layer.10` after `layer.9`."""
    return [int(part) if position % 2 else part for position, part in enumerate(_NUMBER.split(name))]


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that it cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def fold(names: Iterable[str]) -> dict[str, list[str]]:
    """Group names that differ only in their numbers, under a label that stands for exactly those names.

    >>> list(fold(["h.0.fc1", "h.1.fc1", "h.2.fc1", "norm"]))
    ['h.{0..2}.fc1', 'norm']
    """
    groups: dict[tuple[str, ...], dict[tuple[str, ...], str]] = {}
    for name in names:
        parts = _NUMBER.split(name)
        groups.setdefault(tuple(parts[::2]), {})[tuple(parts[1::2])] = name
    return {
        texts[0] + "".join(_numbers(column) + text for column, text in zip(columns, texts[1:], strict=True)): members
        for texts, rows in groups.items()
        for columns, members in _products(rows)
    }


def _products(rows: dict[tuple[str, ...], str]) -> list[tuple[list[list[str]], list[str]]]:
    """Cover rows of numbers with products of columns, so that no label stands for a name that is not there."""
    boxes = [([[number] for number in row], [name]) for row, name in rows.items()]
    for axis in reversed(range(len(next(iter(rows))))):
        merged: dict[tuple[tuple[str, ...], ...], tuple[list[list[str]], list[str]]] = {}
        for columns, members in boxes:
            others = tuple(map(tuple, columns[:axis] + columns[axis + 1 :]))
            if others in merged:
                merged[others][0][axis] += columns[axis]
                merged[others][1].extend(members)
            else:
                merged[others] = (columns, members)
        boxes = list(merged.values())
        for columns, _ in boxes:
            columns[axis].sort(key=int)
    return boxes


def _numbers(numbers: Sequence[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and int(number) == int(runs[-1][-1]) + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    text = ",".join(f"{run[0]}..{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs)
    return text if len(numbers) == 1 else f"{{{text}}}"


def listing(names: Iterable[str], limit: int = 10) -> str:
    """Names for a message: folded, one pattern on an indented line, at most `limit` lines."""
    groups = list(fold(names).items())
    lines = [f"  {printable(label)}" + (f"  ({len(group)})" if group[1:] else "") for label, group in groups[:limit]]
    if left := sum(len(group) for _, group in groups[limit:]):
        lines.append(f"  and {left:,} more")
    return "\n".join(lines)


def closest(name: str, candidates: Iterable[str]) -> str | None:
    """The candidate that `name` was most likely meant to be, if any is near."""
    from difflib import get_close_matches
    from heapq import nlargest

    # Shared segments pick a short list: difflib is too slow for 100,000 names.
    segments = set(name.split("."))
    likely = nlargest(200, candidates, key=lambda other: len(segments.intersection(other.split("."))))
    return next(iter(get_close_matches(name, likely, n=1)), None)
