"""Collects the beginnings and ends of calls, in any framework, into a tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from weightport import frameworks
from weightport.tracing.traces import Arrays, Attribute


@dataclass(frozen=True, eq=False)
class Site:
    """What is known of a call without its arrays. Code that JAX has staged can pass one site many times."""

    framework: str | None
    """None for a product, which is no module."""
    path: str
    type: str
    kind: str | None
    method: str
    attributes: Mapping[str, Attribute]
    holdings: Mapping[str, str]
    """The stored name of each weight of the module and of its children, by its name within the module."""


@dataclass(eq=False)
class Visit:
    """One pass through a site."""

    site: Site
    parent: Visit | None
    kept: bool
    inputs: Arrays = field(default_factory=dict)
    outputs: Arrays = field(default_factory=dict)
    seen: Mapping[str, Fingerprint] = field(default_factory=dict)
    """The weights that the module saw in place of the stored ones, by stored name."""
    finished: bool = False


@dataclass(frozen=True)
class Fingerprint:
    """Equal for arrays that are equal bit for bit."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    digest: int

    @classmethod
    def of(cls, array: np.ndarray) -> Fingerprint:
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return cls(array.shape, array.dtype, xxhash.xxh3_128_intdigest(data.data))


class LimitReached(BaseException):
    """Unwinds a run that has gone far enough. It is no `Exception`, which the model might catch."""


class Recording:
    """The visits of one run, in the order in which they began."""

    def __init__(self, includes: Callable[[str], bool], limit: int | None, follows_weights: bool) -> None:
        self.includes = includes
        self.limit = limit
        self.follows_weights = follows_weights
        self.visits: list[Visit] = []
        self._running: list[Visit] = []
        self._certain: set[Visit] = set()
        self._copies: dict[Fingerprint, np.ndarray] = {}

    @property
    def framework(self) -> str | None:
        """That of the first module called, if any was."""
        return next((visit.site.framework for visit in self.visits if visit.site.framework), None)

    @property
    def current(self) -> Visit | None:
        return self._running[-1] if self._running else None

    def stop_at_limit(self) -> None:
        """End the run if it has made enough calls. Those still running keep their inputs."""
        if self.limit is not None and len(self._certain) >= self.limit:
            for visit in self._running:
                visit.finished = True
            self._running.clear()
            raise LimitReached

    def enter(self, site: Site, inputs: Mapping[str, Any], weights: Mapping[str, Any]) -> Visit:
        parent = self.current
        # The outermost calls hold the run's own input, without which no two traces can be compared.
        visit = Visit(site, parent, kept=parent is None or self.includes(site.path))
        if visit.kept:
            visit.inputs = self.copy(inputs)
        if visit.kept and self.follows_weights:
            visit.seen = {name: Fingerprint.of(frameworks.to_numpy(part)) for name, part in weights.items()}
        # Other methods and wrappers may yet be dropped from the trace, so they do not count towards its limit.
        if visit.kept and site.method == "__call__" and (parent is None or parent.site.path != site.path):
            self._certain.add(visit)
        self.visits.append(visit)
        self._running.append(visit)
        return visit

    def leave(self, site: Site, outputs: Mapping[str, Any] | None) -> None:
        """End the visit to `site`; with no outputs, it failed. Drop any begun inside it that never ended."""
        # Partial evaluation in JAX can run the beginning of a call without its end, or the end alone.
        while any(visit.site is site for visit in self._running):
            visit = self._running.pop()
            if visit.site is site and outputs is not None:
                visit.outputs = self.copy(outputs) if visit.kept else {}
                visit.finished = True
            else:
                self._certain.discard(visit)

    def copy(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Read-only copies, made at once because the model may overwrite the originals; one for equal arrays."""
        return {name: self._copy(frameworks.to_numpy(array)) for name, array in arrays.items()}

    def _copy(self, array: np.ndarray) -> np.ndarray:
        fingerprint = Fingerprint.of(array)
        if fingerprint not in self._copies:
            copy = self._copies[fingerprint] = np.array(array, order="C")
            copy.flags.writeable = False
        return self._copies[fingerprint]
