"""Name patterns as they are written: groups and alternatives are spelt out here, and fields are told apart."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import product
from math import prod

from msgspec import Struct

from weightport.core.errors import RecipeError
from weightport.recipes.expressions import Expression, parse_expression
from weightport.recipes.spec import listed

MAX_SPELLINGS = 4096

_TOKEN = re.compile(r"\\(?P<escaped>[{}|\\])|\{(?P<braces>[^{}]*+)\}|(?P<bar>\|)|(?P<stray>[{}])|[^{}|\\]++|\\")
_RANGE = re.compile(r"([0-9]{1,9})\.\.([0-9]{1,9})")
_FIELD = re.compile(r"(?P<formula>.*?)(?:(?P<span>\.\.\.)|:(?P<width>0[1-9]|0[1-9]d|d))?", re.DOTALL)


class Field(Struct, frozen=True):
    """A part of a name that varies."""

    formula: Expression
    captures: frozenset[str]
    """The names in the formula that are not params."""
    spans: bool = False
    """Whether it may hold dots."""
    width: int | None = None
    """The least number of digits, if it was written as a number."""

    @property
    def is_plain(self) -> bool:
        return isinstance(self.formula.tree, ast.Name) and self.width is None

    @property
    def listed_in(self) -> str | None:
        """For `{modalities[k]}`, the list param."""
        match self.formula.tree:
            case ast.Subscript(ast.Name(param), ast.Name(position)) if self.captures == {position}:
                return param
        return None


Spelling = tuple[str | Field, ...]
_Slots = list[list[str | Field]]  # For each member of a group, its alternatives.


class Pattern(Struct, frozen=True, dict=True):
    """One side of a rule: the members of a group in order, each with its alternative spellings."""

    text: str
    members: tuple[tuple[Spelling, ...], ...]

    @classmethod
    def parse(cls, written: str | list[str], params: Collection[str]) -> "Pattern":
        texts = listed(written)
        return cls(", ".join(texts), tuple(member for text in texts for member in _members(text, params)))

    @property
    def spellings(self) -> list[Spelling]:
        return [spelling for member in self.members for spelling in member]

    @cached_property
    def captures(self) -> frozenset[str]:
        return frozenset().union(*map(captures_of, self.spellings))

    @property
    def _fields(self) -> list[Field]:
        return [part for spelling in self.spellings for part in spelling if isinstance(part, Field)]

    @property
    def lists(self) -> set[tuple[str, str]]:
        """For each `{modalities[k]}`, the param and the capture."""
        return {(field.listed_in, min(field.captures)) for field in self._fields if field.listed_in}

    @property
    def integers(self) -> frozenset[str]:
        """The captures that are used as numbers."""
        return frozenset(name for field in self._fields if not field.is_plain for name in field.captures)

    def __str__(self) -> str:
        return self.text


def captures_of(spelling: Spelling) -> frozenset[str]:
    return frozenset(name for part in spelling if isinstance(part, Field) for name in part.captures)


def escape(name: str) -> str:
    """The pattern that stands for exactly this name."""
    return re.sub(r"[{}|\\]", r"\\\g<0>", name)


def _members(text: str, params: Collection[str]) -> list[tuple[Spelling, ...]]:
    alternatives = list(_alternatives(text, params))
    count = sum(prod(sum(map(len, slots)) for slots in parts) for parts in alternatives)
    if count > MAX_SPELLINGS:
        raise RecipeError(f"{text!r} spells out more than {MAX_SPELLINGS:,} names. Use a capture such as {{i}}.")
    groups = [[[*map(_joined, product(*choice))] for choice in product(*parts)] for parts in alternatives]
    if len(set(map(len, groups))) > 1:
        raise RecipeError(f"the alternatives in {text!r} name different numbers of tensors.")
    return [tuple(spelling for spellings in member for spelling in spellings) for member in zip(*groups, strict=True)]


def _alternatives(text: str, params: Collection[str]) -> Iterator[list[_Slots]]:
    parts: list[_Slots] = []
    for token in _TOKEN.finditer(text):
        if token["stray"]:
            raise RecipeError(f"the braces in {text!r} do not pair up. Braces do not nest; write \\{{ for a plain one.")
        if token["bar"]:
            yield parts
            parts = []
        elif token["braces"] is not None:
            parts.append(_braces(token["braces"], params))
        else:
            literal = token["escaped"] or token[0]
            if token.start() and not parts:
                literal = literal.lstrip()
            if text.startswith("|", token.end()):
                literal = literal.rstrip()
            parts.append([[literal]])
    yield parts


def _braces(inside: str, params: Collection[str]) -> _Slots:
    if ends := _RANGE.fullmatch(inside):
        numbers = range(int(ends[1]), int(ends[2]) + 1)[: MAX_SPELLINGS + 1]
        if not numbers:
            raise RecipeError(f"the range {{{inside}}} is empty.")
        return [[str(number).zfill(len(ends[1]))] for number in numbers]
    if ("," in inside or "|" in inside) and "(" not in inside:
        return [[word.strip() for word in member.split("|")] for member in inside.split(",")]
    written = _FIELD.fullmatch(inside)
    assert written is not None
    formula = parse_expression(written["formula"])
    width = written["width"] and int(written["width"].rstrip("d") or 1)
    field = Field(formula, formula.names.difference(params), bool(written["span"]), width or None)
    if field.spans and not field.is_plain:
        raise RecipeError(f"{{{inside}}} must be a name followed by three dots, such as {{path...}}.")
    return [[field]]


def _joined(parts: Sequence[str | Field]) -> Spelling:
    """The parts with neighbouring text as one."""
    joined: list[str | Field] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined)
