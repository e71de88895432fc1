"""The outcome of a comparison, as plain data that keeps no arrays alive."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from weightport.comparison.causes import Cause, Fault
from weightport.core.arguments import require_type
from weightport.storage.publish import publish_bytes

Status = Literal["agrees", "first", "differs", "not compared"]


@dataclass(frozen=True)
class Divergence:
    """The first module of the port that turns a right input into a wrong output, or hands a child a wrong input.

    Errors are relative: the length of the difference over the length of the longer array.
    """

    path: str
    """The module's dotted name in the port; "" is the model itself."""
    type: str
    reference_path: str | None
    fault: Fault
    """What is wrong: the module's weights, its code, or the input that the runs were given."""
    cause: Cause | None
    """Why, if recomputing confirmed a reason."""
    where: str
    """Which array is the first wrong one, in words."""
    error: float
    largest_difference: float | None
    input_error: float | None
    """The error of the module's input; None if the reference has no such array."""
    tolerance: float


@dataclass(frozen=True)
class ModuleResult:
    """One call of one of the port's modules."""

    path: str
    type: str
    status: Status
    reference_path: str | None
    """The module with the same weights, or the one that gives the same output; several are joined with " + "."""
    shape: tuple[int, ...] | None
    reference_shape: tuple[int, ...] | None
    layout: str
    """How the two outputs differ in layout, if they do."""
    input_error: float | None
    error: float | None
    tolerance: float | None


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` found. It is true if the port is right, and prints as a summary."""

    first: Divergence | None
    output_error: float
    modules: tuple[ModuleResult, ...]
    """In the order in which the calls ended."""
    uncompared_outputs: tuple[str, ...]
    """Results of the port's run that the reference's does not have."""
    unmatched_weights: tuple[str, ...]
    """The port's weights whose values are nowhere in the reference: computed ones, or wrong ones."""
    unused_weights: tuple[str, ...]
    """The reference's weights whose values are nowhere in the port."""
    frameworks: tuple[str, str]
    precision: str
    """The coarsest dtype that either run computes in: "float32", "float16" or "bfloat16"."""
    resolution: float
    """The largest tolerance of any module. A fault that changes a module's output by less may pass."""

    @property
    def ok(self) -> bool:
        """Whether the inputs are equal, the outputs match and no module diverges."""
        return self.first is None

    @property
    def coverage(self) -> float:
        """The share of the port's module calls whose output was compared, from 0 to 1."""
        return sum(module.status != "not compared" for module in self.modules) / max(len(self.modules), 1)

    @property
    def uncompared(self) -> tuple[str, ...]:
        """The port's modules whose output is no array of the reference's."""
        return tuple(dict.fromkeys(module.path for module in self.modules if module.status == "not compared"))

    def assert_ok(self) -> None:
        """Raise an `AssertionError` with the summary unless the port is right."""
        __tracebackhide__ = True  # pytest then shows the caller's line, not this one.
        if not self.ok:
            raise AssertionError(str(self))

    def json(self) -> str:
        """Everything in the comparison. An error that is not finite is null."""
        fields = {"ok": self.ok, "coverage": self.coverage, **msgspec.to_builtins(self, enc_hook=str)}
        if self.first:
            fields["first"]["kind"] = self.first.cause and self.first.cause.kind
        return msgspec.json.format(msgspec.json.encode(fields), indent=2).decode()

    def html(self, path: str | os.PathLike[str]) -> Path:
        """Write a page that needs no other file and no network, and return its path."""
        from weightport.comparison.report.page import render_page

        require_type(path, str | os.PathLike, "`path`", "the path of the page to write")
        target = Path(path).expanduser()
        publish_bytes(target, render_page(self).encode())
        return target

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        from weightport.comparison.report.summary import summarize

        return summarize(self)

    __repr__ = __str__
