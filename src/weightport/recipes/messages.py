"""What the errors of all parts of a recipe have in common."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from weightport.core.errors import CastError, RecipeError, WeightportError
from weightport.core.names import closest


@contextmanager
def citing(where: str) -> Iterator[None]:
    """Put a place in the recipe before the message of whatever goes wrong inside."""
    try:
        yield
    except WeightportError as error:
        kind = CastError if isinstance(error, CastError) else RecipeError
        raise kind(f"{where}: {error}") from error


def choices(mistake: object, known: Iterable[str]) -> str:
    """The sentence that follows "there is no such thing"."""
    known = list(known)
    if near := closest(str(mistake), known):
        return f"Did you mean {near!r}?"
    return f"The choices are {', '.join(known)}." if known else "There are none."
