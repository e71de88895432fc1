"""Which steps to keep."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from weightport.core.errors import ConfigError, FormatError, NotFoundError

Metrics = Mapping[str, float | None]


@dataclass(frozen=True)
class Retention:
    """The fields are `CheckpointManager`'s arguments."""

    keep: int | None
    keep_every: int | None
    keep_best: int
    best_metric: str | None
    best_mode: Literal["min", "max"]

    def __post_init__(self) -> None:
        for name in ("keep", "keep_every", "keep_best"):
            count = getattr(self, name)
            if not ((type(count) is int and count > 0) or (count is None and name != "keep_best")):
                raise ConfigError(f"`{name}` must be a positive integer, not {count!r}.")
        if self.best_mode not in ("min", "max"):
            raise ConfigError(f'`best_mode` must be "min" or "max", not {self.best_mode!r}.')
        if self.keep_best > 1 and self.best_metric is None:
            raise ConfigError('`keep_best` needs the metric to rank by, such as best_metric="loss".')

    def check_metrics(self, metrics: Metrics) -> None:
        """A misspelt metric would let the best step be deleted."""
        if metrics and self.best_metric is not None and self.best_metric not in metrics:
            raise ConfigError(
                f"The metrics {list(metrics)} lack {self.best_metric!r}, by which the best step is chosen. "
                "Add it, as None if it was not measured."
            )

    def ranked(self, metrics: Mapping[int, Metrics]) -> list[int]:
        """The steps that have a score, best first; of equals, the earlier."""
        sign = 1 if self.best_mode == "min" else -1
        scores = {step: found.get(self.best_metric or "") for step, found in metrics.items()}
        known = [(sign * score, step) for step, score in scores.items() if score is not None and not math.isnan(score)]
        return [step for _, step in sorted(known)]

    def expired(self, steps: Sequence[int], metrics_of: Callable[[int], Metrics]) -> list[int]:
        """Those of the ascending `steps` that no rule keeps."""
        if self.keep is None and self.keep_every is None:
            return []
        old = [step for step in steps[: -(self.keep or 1)] if not self.keep_every or step % self.keep_every]
        metrics: dict[int, Metrics] = {}
        for step in steps if self.best_metric else old:
            try:
                metrics[step] = metrics_of(step)
            except (FormatError, NotFoundError):
                continue  # Damaged, or from a newer weightport: it may be the best, so it is the user's to delete.
        best = self.ranked(metrics)[: self.keep_best]
        return [step for step in old if step in metrics and step not in best]
