"""What a cause's test returns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from weightport.comparison.pairing.runs import Use
from weightport.tracing import Call

Fault = Literal["weights", "code", "input"]


class Cause(str):
    """A sentence or two that say what is wrong and how to fix it. `kind` is a fixed word for programs to test."""

    kind: str

    def __new__(cls, kind: str, text: str) -> Cause:
        cause = super().__new__(cls, text)
        cause.kind = kind
        return cause

    def __reduce__(self) -> tuple[type[Cause], tuple[str, str]]:
        return Cause, (self.kind, str(self))


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    residual: float = 0.0
    """How much of the port's output the cause leaves unexplained."""
    fault: Fault = "code"
    carrier: Use | None = None
    """The array that brought the fault in, if it was made elsewhere: a mask, a table of angles."""
    module: Call | None = None
    """The module to blame, if it is not the one that took the step: the owner of a weight, say."""
    is_decisive: bool = True
    """False for a difference that a right port could have on purpose and undo later."""

    @property
    def cause(self) -> Cause:
        return Cause(self.kind, self.text)
