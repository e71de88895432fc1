"""`weightport.CheckpointManager`."""

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat

from weightport.core.arguments import require_type
from weightport.core.collection import collector_paused
from weightport.core.configs import plain_config
from weightport.core.errors import ConfigError, NotFoundError, StorageError
from weightport.sources.step_records import Metrics, Record
from weightport.storage.addresses import Address, locate
from weightport.storage.locations import LocalLocation
from weightport.tensors import scanning
from weightport.training.background import BackgroundSave
from weightport.training.capture import capture
from weightport.training.leniency import Leniency
from weightport.training.processes import Peers
from weightport.training.restoring import restore_into
from weightport.training.retention import Retention
from weightport.training.saved import Saved
from weightport.training.saving import Save, sharing_failures
from weightport.training.scopes import Scopes, check_config, chosen_scope, resolve_scopes
from weightport.training.snapshots import Snapshots
from weightport.training.steps import Run


@dataclass(frozen=True)
class Restored:
    step: int
    state: Any
    config: Any
    """As it was saved, in plain containers."""
    metrics: Metrics


class CheckpointManager:
    """Saves a trainer's state as numbered steps in a folder, and restores it. See docs/training.md.

    Every step is kept, unless `keep` (the last N) or `keep_every` (multiples of N) is given; then so are the
    `keep_best` steps by `best_metric`. `scopes` and `defaults` are those of `check_config`.

    Under jax.distributed or torch.distributed every process must call `save`, unless `collective` is false, and
    waits `timeout` seconds for each of the others.
    """

    def __init__(
        self,
        folder: Address,
        *,
        keep: int | None = None,
        keep_every: int | None = None,
        keep_best: int = 1,
        best_metric: str | None = None,
        best_mode: Literal["min", "max"] = "min",
        scopes: Scopes | str | None = None,
        defaults: Mapping[str, Any] | None = None,
        collective: bool = True,
        timeout: float = 600,
    ) -> None:
        if not isinstance(location := locate(folder), LocalLocation):
            raise StorageError(f"{location} is not a folder on a file system, which steps need. Mount it first.")
        if not (isinstance(timeout, SupportsFloat) and float(timeout) > 0):
            raise ConfigError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
        self.folder = location.path.absolute()
        self._run = Run(self.folder)
        self._retention = Retention(keep, keep_every, keep_best, best_metric, best_mode)
        self._scopes, self._defaults = resolve_scopes(scopes, defaults)
        self._collective, self._timeout = collective, float(timeout)
        self._snapshots = Snapshots()
        self._pending: BackgroundSave | None = None

    @collector_paused()
    def save(
        self,
        step: int,
        state: Any,
        *,
        config: Any = None,
        metrics: Mapping[str, Any] | None = None,
        background: bool = False,
        overwrite: bool = False,
    ) -> None:
        """Write a step durably, then delete those that are no longer kept.

        With `background`, return once the state is copied; `wait`, `close` or the next call raises what went wrong.
        """
        peers = Peers.current(self._timeout) if self._collective else None
        with sharing_failures(peers):
            self.wait()
            record = Record(
                _step_number(step), plain_config(config), _metric_values({} if metrics is None else metrics)
            )
            self._retention.check_metrics(record.metrics)
            self._run.check_free(record.step, overwrite)
            captured = capture(state)
            if background:
                captured = self._snapshots.take(captured)
        record = replace(record, kinds=captured.kinds, library=captured.library, processes=peers.size if peers else 1)
        save = Save(self._run, self._retention, overwrite, record, captured, peers)
        if background:
            self._pending = BackgroundSave(save, record.step)
        else:
            save()

    @collector_paused()
    def restore(
        self,
        step: int | None = None,
        *,
        like: Any = None,
        config: Any = None,
        scope: str | None = None,
        subtree: str = "",
        recipe: Any = None,
        params: Mapping[str, Any] | None = None,
        allow_missing: str | Iterable[str] = (),
        allow_unused: str | Iterable[str] = (),
        cast: bool = False,
    ) -> Restored:
        """Read a step, by default the latest. A damaged one is an error, never a reason to take another.

        With `like`, the state has that template's containers, array types and shardings, and its mutable modules and
        optimizers are filled in place. `config` is checked against the saved one in `scope` before any array is read.
        """
        self.wait()
        chosen_scope(self._scopes, scope)
        if scope is not None and config is None:
            raise ConfigError(f"The scope {scope!r} has nothing to check. Pass this run's config as config=.")
        require_type(subtree, str, "subtree", 'a dotted name, such as "params"', ConfigError)
        leniency = Leniency.of(allow_missing, allow_unused, cast)

        def check(record: Record, folder: Path) -> None:
            if config is not None:
                check_config(record.config, config, self._scopes, scope, defaults=self._defaults, where=str(folder))

        record, stored = self._run.open(None if step is None else _step_number(step), check)
        with stored:
            saved = Saved.of(stored, record, subtree.removesuffix("."), recipe, params)
            state = saved.plain_tree() if like is None else restore_into(like, saved, leniency)
        return Restored(record.step, state, record.config, record.metrics)

    def steps(self) -> list[int]:
        """The complete steps, in ascending order."""
        return self._run.steps()

    def latest(self) -> int | None:
        return self._run.latest()

    def best(self) -> int:
        """The step with the best `best_metric`."""
        if (metric := self._retention.best_metric) is None:
            raise ConfigError('The best step needs the metric to rank by, such as best_metric="loss".')
        self.wait()
        metrics = {step: self._run.record(step).metrics for step in self._run.steps()}
        if not (ranked := self._retention.ranked(metrics)):
            raise NotFoundError(f"No step in {self.folder} has the metric {metric!r}. Pass it to save in metrics=.")
        return ranked[0]

    def verify(self, step: int | None = None) -> None:
        """Check every byte of a step, by default the latest, against its checksums, in constant memory."""
        self.wait()
        _, stored = self._run.open(None if step is None else _step_number(step))
        with stored:
            scanning.check(stored.values())

    def delete(self, step: int) -> None:
        """Remove a step, such as a damaged one. In a job of several processes, call it from one."""
        self.wait()
        self._run.delete(_step_number(step))

    def wait(self) -> None:
        """Return once the last save is durable, or raise why it is not."""
        if self._pending is not None:
            self._pending.result()

    def close(self) -> None:
        """`wait`, and give back the memory that background saves use."""
        try:
            self.wait()
        finally:
            self._snapshots = Snapshots()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _step_number(step: Any) -> int:
    try:
        number = -1 if isinstance(step, bool) else operator.index(step)
    except TypeError:
        number = -1
    if number < 0:
        shown = repr(step) if isinstance(step, int | float | str) else f"a {type(step).__name__}"
        raise ConfigError(
            f"A step is a whole number from 0 up, not {shown}. Write save(step, state) and restore(step, like=state)."
        )
    return number


def _metric_values(metrics: Any) -> Metrics:
    require_type(metrics, Mapping, "metrics", 'a dict of numbers, such as {"loss": 0.5}', ConfigError)
    values: dict[str, float | None] = {}
    for name, value in metrics.items():
        try:
            values[str(name)] = None if value is None else float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(f"The metric {name!r} must be one number or None. Reduce it first.") from error
    return values
