"""`weightport.verify`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from weightport.core.collection import collector_paused
from weightport.core.names import printable
from weightport.sources.open import OpenOptions, borrow
from weightport.sources.step_records import verify_step
from weightport.tensors import floats
from weightport.tensors.reading import stored_sources
from weightport.tensors.scanning import Types, scan

_LINES = 20


@dataclass(frozen=True, repr=False)
class Verification:
    """A checkpoint whose structure and checksums are sound. Falsy if it holds a NaN or an infinity."""

    origin: str
    tensors: int
    checksummed: int
    """How many of the tensors had a checksum to verify."""
    nan: Mapping[str, int]
    infinite: Mapping[str, int]

    @property
    def ok(self) -> bool:
        return not self.nan and not self.infinite

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        checksums = f"{self.checksummed:,} checksums match" if self.checksummed else "no checksums to verify"
        faulty = list(dict.fromkeys([*self.nan, *self.infinite]))
        values = f"{len(faulty):,} with values that are not finite:" if faulty else "all values finite."
        lines = [f"{printable(self.origin)}: {self.tensors:,} tensors, {checksums}, {values}"]
        for name in faulty[:_LINES]:
            counts = {"NaN": self.nan.get(name), "infinite": self.infinite.get(name)}
            lines.append(f"  {printable(name)}: " + ", ".join(f"{n:,} {kind}" for kind, n in counts.items() if n))
        return "\n".join(lines + [f"  and {len(faulty) - _LINES:,} more"] * (len(faulty) > _LINES))

    __repr__ = __str__


@collector_paused()
def verify(source: Any, **options: Unpack[OpenOptions]) -> Verification:
    """Read all of a source. Damage to its structure or a checksum mismatch raises; NaN and infinity are counted."""
    with borrow(source, **options) as checkpoint:
        verify_step(checkpoint)
        names, tensors = list(checkpoint), [tensor.raw for tensor in checkpoint.values()]
        found: list[tuple[int, int, int]] = []

        def count(index: int, values: np.ndarray) -> None:
            wide = floats.widen(values, tensors[index].type)
            found.append((index, int(np.count_nonzero(np.isnan(wide))), int(np.count_nonzero(np.isinf(wide)))))

        scan([(tensor,) for tensor in tensors], _any_special, count)
    nan: dict[str, int] = {}
    infinite: dict[str, int] = {}
    for index, *counts in sorted(found):
        for totals, amount in zip((nan, infinite), counts, strict=True):
            if amount:
                totals[names[index]] = totals.get(names[index], 0) + amount
    checksummed = sum(any(part.checksum for part in stored_sources([tensor])) for tensor in tensors)
    return Verification(checkpoint.origin, len(tensors), checksummed, nan, infinite)


def _any_special(types: Types, values: np.ndarray) -> bool:
    return types[0].kind in ("float", "complex") and floats.any_special(values, types[0])
