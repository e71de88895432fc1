"""Running tasks on a dask.distributed cluster, which retries those of a worker that dies."""

import pickle
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from weightport.core.arguments import require_type
from weightport.core.errors import StorageError, WeightportError
from weightport.core.optional import require
from weightport.core.threads import Task

_WORKER_WAIT_SECONDS = 300

# A task uses all of its worker's cores itself, and one at a time bounds the worker's memory.
_worker_turn = threading.Lock()


def run_on_cluster(scheduler: Any, tasks: Sequence[Task], on_done: Callable[[int], object]) -> None:
    """Run tasks through a scheduler's address or a client, and tell `on_done` the position of each that ends."""
    distributed = require("distributed", extra="cluster", purpose="Converting on a cluster")
    require_type(scheduler, str | distributed.Client, "scheduler", "an address such as tcp://host:8786, or a Client")
    with ExitStack() as stack:
        try:
            if isinstance(scheduler, str):
                scheduler = stack.enter_context(distributed.Client(scheduler, set_as_default=False))
            scheduler.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        except (OSError, ValueError) as error:
            raise StorageError(f"No dask worker can be reached through {scheduler}: {error}") from error
        pending = {scheduler.submit(_run, _pickled(task), pure=False): index for index, task in enumerate(tasks)}
        stack.callback(lambda: scheduler.cancel(list(pending)))
        for future in distributed.as_completed(pending):
            try:
                future.result()
            except (distributed.KilledWorker, distributed.CancelledError) as error:
                raise StorageError(f"The cluster gave up on a shard ({error}). Run again to resume.") from error
            on_done(pending.pop(future))


def _pickled(task: Task) -> bytes:
    import cloudpickle

    try:
        pickle.loads(pickled := cloudpickle.dumps(task))  # Some objects fail only on the way back.
    except (TypeError, AttributeError, pickle.PickleError) as error:
        raise WeightportError(
            f"Workers cannot open this source for themselves ({error}). Convert it without a scheduler."
        ) from error
    return pickled


def _run(task: bytes) -> None:
    # Unpickled here and not by dask, so that a source that the worker cannot open is this task's error.
    with _worker_turn:
        pickle.loads(task)()
