"""The mismatches between a step and a template that the user allows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from weightport.core.errors import ConfigError


@dataclass(frozen=True)
class Leniency:
    missing: Sequence[str]
    unused: Sequence[str]
    cast: bool

    @classmethod
    def of(cls, missing: str | Iterable[str], unused: str | Iterable[str], cast: bool) -> "Leniency":
        return cls(_patterns("allow_missing", missing), _patterns("allow_unused", unused), cast)

    def allows_missing(self, name: str) -> bool:
        return _matches(name, self.missing)

    def allows_unused(self, name: str) -> bool:
        return _matches(name, self.unused)


def _patterns(option: str, given: Any) -> list[str]:
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(f'`{option}` takes a name or a pattern, or a list of them, not {given!r}. "*" allows all.')
    return patterns


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
