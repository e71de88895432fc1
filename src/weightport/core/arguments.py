"""Checks of arguments that several public functions take."""

from collections.abc import Iterable
from typing import Any

from weightport.core.errors import WeightportError


def as_patterns(given: object, argument: str, error: type[WeightportError] = WeightportError) -> list[str]:
    """One `fnmatch` pattern, or several."""
    patterns = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise error(f'{argument} must be an fnmatch pattern such as "head.*", or a list of them, not {given!r}.')
    return list(map(str, patterns))


def require_type(
    given: Any, types: Any, argument: str, expected: str, error: type[WeightportError] = WeightportError
) -> None:
    """Refuse an argument of another type. Only the type is named, since the value may be a secret or huge."""
    if not isinstance(given, types):
        raise error(f"{argument} must be {expected}, not {type(given).__name__}.")
