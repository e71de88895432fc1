"""What rounding alone may have done so far, and so how large an error is too large."""

from __future__ import annotations

from dataclasses import dataclass

from weightport.comparison.arrays.numerics import SINGLE
from weightport.comparison.pairing.links import Link


@dataclass(frozen=True)
class Precision:
    """Relative errors that mean something in runs of a given precision."""

    exact: float
    """A step that is recomputed this closely can't be recomputed better."""
    visible: float
    """The smallest change that stands out from the rounding of one step."""
    rounding: float
    """The most that one step's own rounding may add."""
    floor: float
    """The tolerance before there is any noise."""
    jump: float
    """How many times one step may multiply the noise."""
    ceiling: float
    """The tolerance however much noise there is."""
    unexplained: float
    """The share of a difference that a cause may leave unexplained."""

    @classmethod
    def of(cls, spacing: float) -> Precision:
        if spacing <= SINGLE:
            return cls(exact=3e-7, visible=1e-6, rounding=1e-5, floor=8e-6, jump=8, ceiling=2e-3, unexplained=0.02)
        return cls(
            exact=spacing / 2,
            visible=spacing,
            rounding=1.5 * spacing,
            floor=3 * spacing,
            jump=4,
            ceiling=0.5,
            unexplained=0.1,
        )


@dataclass
class Noise:
    precision: Precision
    level: float = 0.0
    """The largest error that has been put down to rounding."""

    def tolerance(self, link: Link, *, from_layer: bool = True) -> float:
        array, precision = link.port.array, self.precision
        # A few numbers can be far from the mean error by luck.
        luck = 1 + 4 / min(array.size, link.reference.array.size)
        # Free code may turn positions into angles, whose error grows with the length of the sequence.
        angles = 0 if from_layer else SINGLE * max(array.shape[:-1], default=0)
        return min(luck * max(precision.floor + angles, precision.jump * self.level), precision.ceiling)

    def admit(self, link: Link) -> None:
        self.level = max(self.level, link.error)
