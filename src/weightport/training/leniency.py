"""The mismatches between a step and a template that the user allows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from weightport.core.arguments import as_patterns
from weightport.core.errors import ConfigError


@dataclass(frozen=True)
class Leniency:
    missing: Sequence[str]
    unused: Sequence[str]
    cast: bool

    @classmethod
    def of(cls, missing: str | Iterable[str], unused: str | Iterable[str], cast: bool) -> "Leniency":
        missing = as_patterns(missing, "allow_missing", ConfigError)
        return cls(missing, as_patterns(unused, "allow_unused", ConfigError), cast)

    def allows_missing(self, name: str) -> bool:
        return _matches(name, self.missing)

    def allows_unused(self, name: str) -> bool:
        return _matches(name, self.unused)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)
