"""Turns the names of repeated layers into patterns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from weightport.recipes.patterns import escape

Row = tuple[int, ...]
"""The numbers in one application of a rule: those of each name in turn."""

_NUMBER = re.compile(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])")
_CAPTURES = "ijklmn"
_TERM = re.compile(rf"(?<!\\)\{{((?P<scale>[0-9]+)\*)?(?P<capture>[{_CAPTURES}])(?P<offset>[+-][0-9]+)?\}}")


def outline(name: str) -> tuple[str, ...]:
    """The text around a name's numbers."""
    return tuple(_NUMBER.split(name)[::2])


def numbers(name: str) -> Row:
    return tuple(map(int, _NUMBER.findall(name)))


@dataclass(frozen=True)
class Term:
    """A column of numbers as `scale * capture + offset`."""

    offset: int
    capture: str = ""
    scale: int = 1

    def __str__(self) -> str:
        if not self.capture:
            return str(self.offset)
        scaled = self.capture if self.scale == 1 else f"{self.scale}*{self.capture}"
        return f"{{{scaled}{self.offset:+d}}}" if self.offset else f"{{{scaled}}}"


def fit(rows: Sequence[Row], first: Sequence[int] = ()) -> list[Term] | None:
    """A term for each column, with as few captures as will do. The columns `first` become plain captures."""
    columns = list(zip(*rows, strict=True))
    # Whichever column counts in the smallest steps, from the lowest number, makes the others whole multiples.
    order = sorted(
        range(len(columns)),
        key=lambda place: (place not in first, max(columns[place]) - min(columns[place]), min(columns[place])),
    )
    bases: dict[str, Row] = {}
    terms = {}
    for place in order:
        column = columns[place]
        found = (
            Term(column[0]) if len(set(column)) == 1 and place not in first else next(_multiples(column, bases), None)
        )
        if found is None:
            if len(bases) == len(_CAPTURES):
                return None
            found = Term(0, _CAPTURES[len(bases)])
            bases[found.capture] = column
        terms[place] = found
    return [terms[place] for place in range(len(columns))]


def _multiples(column: Row, bases: dict[str, Row]) -> Iterator[Term]:
    for capture, base in bases.items():
        other = next((row for row, number in enumerate(base) if number != base[0]), 0)
        scale = (column[other] - column[0]) // (base[other] - base[0]) if other else 1
        offset = column[0] - scale * base[0]
        if scale > 0 and all(number == scale * at + offset for number, at in zip(column, base, strict=True)):
            yield Term(offset, capture, scale)


def pattern(name: str, terms: Sequence[Term]) -> str:
    """The name with these terms for its numbers."""
    *texts, last = map(escape, outline(name))
    return "".join(f"{text}{term}" for text, term in zip(texts, terms, strict=True)) + last


def captures(row: Row, terms: Sequence[Term]) -> dict[str, int] | None:
    """The values for which the terms give this row, if there are any."""
    values: dict[str, int] = {}
    for number, term in zip(row, terms, strict=True):
        value, left_over = divmod(number - term.offset, term.scale)
        if left_over or value < 0 or value != (values.setdefault(term.capture, value) if term.capture else 0):
            return None
    return values


def captures_in(pattern: str) -> set[str]:
    return {term["capture"] for term in _TERM.finditer(pattern)}


def filled(pattern: str, values: dict[str, int]) -> str:
    """The pattern with numbers in place of the captures that have values."""

    def number(term: re.Match[str]) -> str:
        if term["capture"] not in values:
            return term[0]
        return str(int(term["scale"] or 1) * values[term["capture"]] + int(term["offset"] or 0))

    return _TERM.sub(number, pattern)


def shared_length(sequences: Sequence[Sequence[str]]) -> int:
    """How long they all begin alike."""
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))


def pattern_like(name: str, models: Sequence[tuple[str, str]]) -> str:
    """A pattern for a name, which begins as the pattern of the model name that it shares most segments with does."""
    segments = name.split(".")
    best = [escape(name)]
    for model, known in models:
        shared = shared_length([segments, model.split(".")])
        if known.count(".") == model.count(".") and shared >= len(best):
            best = [*known.split(".")[:shared], *map(escape, segments[shared:])]
    return ".".join(best)
