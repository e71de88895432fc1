"""One spelling of a name with its params filled in: it can match names and make them."""

import re
from collections.abc import Callable, Collection
from functools import cache, cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from weightport.core.errors import RecipeError
from weightport.recipes.expressions import Scope, as_integer
from weightport.recipes.patterns import Field, Spelling

Captures = dict[str, Any]

MAX_NAME_LENGTH = 4096

_SPAN, _SEGMENT, _DIGITS = ".+?", "[^.]+?", "[0-9]{1,18}+"


class _Reader(NamedTuple):
    """How a field is found in a name. `value` gives None for text that the field cannot have made."""

    capture: str
    regex: str
    value: Callable[[str], Any] = str


class Template:
    def __init__(self, spelling: Spelling, params: Scope, integers: Collection[str]) -> None:
        self._params, self._integers = params, integers
        self._parts = [part if _varies(part) else self._text(part, {}) for part in spelling]
        self.literals = [part for part in self._parts if isinstance(part, str)]
        self.exact = "".join(self.literals) if len(self.literals) == len(self._parts) else None

    def render(self, captures: Captures) -> str:
        name = self._format % tuple([text(captures) for text in self._writers])
        if len(name) > MAX_NAME_LENGTH:
            raise RecipeError(f"the name {name[:60]!r}... is longer than {MAX_NAME_LENGTH:,} characters.")
        return name

    @cached_property
    def _format(self) -> str:
        return "".join(part.replace("%", "%%") if isinstance(part, str) else "%s" for part in self._parts)

    @cached_property
    def _writers(self) -> list[Callable[[Captures], Any]]:
        return [self._writer(part) for part in self._parts if isinstance(part, Field)]

    def _writer(self, field: Field) -> Callable[[Captures], Any]:
        key = itemgetter(*field.captures)
        if field.is_plain:
            return key
        texts: dict[Any, str] = {}  # Many names share each index.

        def text(captures: Captures) -> str:
            return texts.get(key(captures)) or texts.setdefault(key(captures), self._text(field, captures))

        return text

    def _text(self, part: str | Field, captures: Captures) -> str:
        if isinstance(part, str):
            return part
        value = self._evaluate(part, captures)
        if isinstance(value, str):
            return value
        number = as_integer(value, f"{{{part.formula.text}}}")
        if number < 0:
            raise RecipeError(f"{{{part.formula.text}}} is {number} for {captures}, and an index cannot be negative.")
        return str(number).zfill(part.width or 1)

    def _evaluate(self, field: Field, captures: Captures) -> Any:
        return field.formula(lambda name: captures[name] if name in captures else self._params(name))

    def match(self, name: str) -> Captures | None:
        found = self._regex.fullmatch(name)
        if found is None:
            return None
        captures: Captures = {}
        for (capture, _, convert), text in zip(self._readers, found.groups(), strict=True):
            value = convert(text)
            if value is None or captures.setdefault(capture, value) != value:
                return None
        return captures

    @cached_property
    def _readers(self) -> list[_Reader]:
        return [self._reader(part) for part in self._parts if isinstance(part, Field)]

    def _reader(self, field: Field) -> _Reader:
        capture = min(field.captures)
        if field.is_plain and capture not in self._integers:
            return _Reader(capture, _SPAN if field.spans else _SEGMENT)
        if field.listed_in:
            listed = self._params(field.listed_in)
            if not isinstance(listed, list):
                raise RecipeError(f"{{{field.formula.text}}} needs a list, but {field.listed_in} is {listed!r}.")
            positions = {str(member): position for position, member in enumerate(listed)}
            return _Reader(capture, _SPAN if "." in "".join(positions) else _SEGMENT, positions.get)
        if len(field.captures) > 1 or not field.formula.is_affine_in(capture):
            raise RecipeError(f"{{{field.formula.text}}} cannot be read from a name. Only forms like {{2*i+1}} can.")
        start, second = (as_integer(self._evaluate(field, {capture: at}), field.formula.text) for at in (0, 1))
        if start == second:
            raise RecipeError(f"{{{field.formula.text}}} is {start} whatever {capture} is.")

        @cache
        def solve(digits: str) -> int | None:
            index, rest = divmod(int(digits) - start, second - start)
            return None if rest or index < 0 or digits != digits.lstrip("0").zfill(field.width or 1) else index

        return _Reader(capture, _DIGITS, solve)

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        """Each wildcard and what follows it, up to the next one as wide, is atomic: backtracking cannot multiply."""
        readers = iter(self._readers)
        regex = ""
        wildcards: list[str] = []
        for part in self._parts:
            if isinstance(part, str):
                regex += re.escape(part)
                continue
            wanted = next(readers).regex
            if wanted != _DIGITS:
                while wildcards and (wanted == _SPAN or wildcards[-1] == _SEGMENT):
                    wildcards.pop()
                    regex += ")"
                wildcards.append(wanted)
                regex += "(?>"
            regex += f"({wanted})"
        return re.compile(regex + r"\Z" + ")" * len(wildcards), re.DOTALL)


def _varies(part: str | Field) -> bool:
    return isinstance(part, Field) and bool(part.captures)
