"""A match with the evidence for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from weightport.inference.matches.match import Match

MOST_ALTERNATIVES = 3


@dataclass(frozen=True)
class Finding:
    match: Match
    evidence: str
    """Why it is right or, for a guess, what is in doubt."""
    is_guess: bool = False
    alternatives: Sequence[Match] = ()
