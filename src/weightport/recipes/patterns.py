"""Name patterns as they are written: groups and alternatives are spelt out here, and fields are told apart."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, product
from math import prod

from msgspec import Struct
from msgspec.structs import replace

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
    def spans(self) -> frozenset[str]:
        """The captures that may hold dots."""
        return frozenset(name for field in self._fields if field.spans for name in field.captures)

    @property
    def integers(self) -> frozenset[str]:
        """The captures that are used as numbers."""
        return frozenset(name for field in self._fields if not field.is_plain for name in field.captures)

    def spanning(self, captures: Collection[str]) -> "Pattern":
        """The same pattern, in which these captures may hold dots."""

        def widened(part: str | Field) -> str | Field:
            if isinstance(part, Field) and part.is_plain and not part.captures.isdisjoint(captures):
                return replace(part, spans=True)
            return part

        members = tuple(tuple(tuple(map(widened, spelling)) for spelling in member) for member in self.members)
        return Pattern(self.text, members)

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
    if _RANGE.fullmatch(inside) or (("," in inside or "|" in inside) and "(" not in inside):
        members = chain.from_iterable(_spelt_out(member.strip()) for member in inside.split(","))
        return [[word.strip() for word in member.split("|")] for member in islice(members, MAX_SPELLINGS + 1)]
    written = _FIELD.fullmatch(inside)
    assert written is not None
    try:
        formula = parse_expression(written["formula"])
    except RecipeError as error:
        raise RecipeError(
            f"in {{{inside[:60]}}}: {error} Braces hold a capture such as {{i}} or {{path...}}, whose name is no "
            "Python keyword; a group such as {q,k,v}; or arithmetic such as {2*i+1}."
        ) from error
    width = written["width"] and int(written["width"].rstrip("d") or 1)
    field = Field(formula, formula.names.difference(params), bool(written["span"]), width or None)
    if field.spans and not field.is_plain:
        raise RecipeError(f"{{{inside}}} must be a name followed by three dots, such as {{path...}}.")
    return [[field]]


def _spelt_out(member: str) -> Iterable[str]:
    """A member of a group, or the numbers of a range such as `00..11`."""
    if not (ends := _RANGE.fullmatch(member)):
        return [member]
    if int(ends[1]) > int(ends[2]):
        raise RecipeError(f"the range {{{member}}} is empty.")
    return (str(number).zfill(len(ends[1])) for number in range(int(ends[1]), int(ends[2]) + 1))


def _joined(parts: Sequence[str | Field]) -> Spelling:
    """The parts with neighbouring text as one."""
    joined: list[str | Field] = []
    for part in parts:
        if isinstance(part, str) and joined and isinstance(joined[-1], str):
            joined[-1] += part
        elif part != "":
            joined.append(part)
    return tuple(joined)
