"""One spelling of a name with its params filled in: it can match names and make them."""

import re
from collections.abc import Callable, Collection, Iterable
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

    def render(self, matches: Iterable[Captures]) -> list[str]:
        """The name for each set of captures."""
        if self._computed:
            matches = (captures | {key: text(captures) for key, text in self._computed} for captures in matches)
        names = list(map(self._format.__mod__, matches))
        if len(longest := max(names, key=len, default="")) > MAX_NAME_LENGTH:
            raise RecipeError(f"the name {longest[:60]!r}... is longer than {MAX_NAME_LENGTH:,} characters.")
        return names

    @cached_property
    def _format(self) -> str:
        """A %-format over the captures. A field that is computed from them goes by its position."""
        return "".join(
            part.replace("%", "%%") if isinstance(part, str) else f"%({min(part.captures) if part.is_plain else at})s"
            for at, part in enumerate(self._parts)
        )

    @cached_property
    def _computed(self) -> list[tuple[str, Callable[[Captures], str]]]:
        return [(str(at), self._writer(field)) for at, field in self._fields if not field.is_plain]

    @property
    def _fields(self) -> list[tuple[int, Field]]:
        return [(at, part) for at, part in enumerate(self._parts) if isinstance(part, Field)]

    def _writer(self, field: Field) -> Callable[[Captures], str]:
        key = itemgetter(*field.captures)
        texts: dict[Any, str] = {}  # Many names share each index.
        return lambda captures: texts.get(key(captures)) or texts.setdefault(key(captures), self._text(field, captures))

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

    def match(self, names: Iterable[str]) -> dict[str, Captures]:
        """The names that fit, each with its captures."""
        if self.exact is not None:  # A recipe may spell out thousands of names, and a regex is slow to compile.
            return {name: {} for name in names if name == self.exact}
        fullmatch = self._regex.fullmatch
        if self._captures_are_text:
            return {name: found.groupdict() for name in names if (found := fullmatch(name))}
        fitting = ((name, self._captures(found.groups())) for name in names if (found := fullmatch(name)))
        return {name: captures for name, captures in fitting if captures is not None}

    @property
    def is_ambiguous(self) -> bool:
        """Whether a name could be cut into the captures in several ways, as `a_b_c` can for `{x}_{y}`."""
        outline = "".join("." * ("." in part) if isinstance(part, str) else "*" for part in self._parts)
        return "**" in outline or sum(field.spans for _, field in self._fields) > 1

    def _captures(self, texts: tuple[str, ...]) -> Captures | None:
        captures: Captures = {}
        for (capture, _, convert), text in zip(self._readers, texts, strict=True):
            value = convert(text)
            if value is None or captures.setdefault(capture, value) != value:
                return None
        return captures

    @cached_property
    def _captures_are_text(self) -> bool:
        """Whether each capture occurs once and is taken as it stands, so that the regex can name its group."""
        return len({reader.capture for reader in self._readers if reader.value is str}) == len(self._readers)

    @cached_property
    def _readers(self) -> list[_Reader]:
        return [self._reader(field) for _, field in self._fields]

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
            capture, wanted, _ = next(readers)
            if wanted != _DIGITS:
                while wildcards and (wanted == _SPAN or wildcards[-1] == _SEGMENT):
                    wildcards.pop()
                    regex += ")"
                wildcards.append(wanted)
                regex += "(?>"
            if wanted == _SPAN and part is self._fields[-1][1]:
                wanted = ".+"  # The last field can end in only one place, which is found sooner from the back.
            regex += f"(?P<{capture}>{wanted})" if self._captures_are_text else f"({wanted})"
        return re.compile(regex + r"\Z" + ")" * len(wildcards), re.DOTALL)


def _varies(part: str | Field) -> bool:
    return isinstance(part, Field) and bool(part.captures)
