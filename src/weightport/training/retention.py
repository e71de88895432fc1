"""Which steps to keep."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from weightport.core.arguments import require_type
from weightport.core.errors import ConfigError
from weightport.sources.step_records import Metrics


@dataclass(frozen=True)
class Retention:
    """The fields are `CheckpointManager`'s arguments."""

    keep: int | None
    keep_every: int | None
    keep_best: int
    best_metric: str | None
    best_mode: Literal["min", "max"]

    def __post_init__(self) -> None:
        counts = {"keep": self.keep, "keep_every": self.keep_every}
        given = {name: count for name, count in counts.items() if count is not None} | {"keep_best": self.keep_best}
        for name, count in given.items():
            if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 1:
                raise ConfigError(f"`{name}` must be a positive integer, not {count!r}.")
        require_type(self.best_metric, str | None, "best_metric", 'a name, such as "loss"', ConfigError)
        if self.best_mode not in ("min", "max"):
            raise ConfigError(f'`best_mode` must be "min" or "max", not {self.best_mode!r}.')
        if self.keep_best > 1 and self.best_metric is None:
            raise ConfigError('`keep_best` needs the metric to rank by, such as best_metric="loss".')

    @property
    def keeps_all(self) -> bool:
        return self.keep is None and self.keep_every is None

    def is_periodic(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0

    def check_metrics(self, metrics: Metrics) -> None:
        """A misspelt metric would let the best step be deleted."""
        if metrics and self.best_metric is not None and self.best_metric not in metrics:
            raise ConfigError(
                f"The metrics {list(metrics)} lack {self.best_metric!r}, by which the best step is chosen. "
                "Add it, as None if it was not measured."
            )

    def ranked(self, metrics: Mapping[int, Metrics]) -> list[int]:
        """The steps that have a score, best first; of equals, the earlier."""
        if self.best_metric is None:
            return []
        sign = 1 if self.best_mode == "min" else -1
        scores = {step: found.get(self.best_metric) for step, found in metrics.items()}
        known = [(sign * score, step) for step, score in scores.items() if score is not None and not math.isnan(score)]
        return [step for _, step in sorted(known)]
