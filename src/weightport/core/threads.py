"""The one thread pool. NumPy, hashing and file calls release the GIL, so threads overlap them.

`concurrent.futures` would cost a tenth of the command's start-up, and keeps starting tasks after one has failed.
"""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

Task = Callable[[], object]

MAX_THREADS = 16

_FEW_CALLS, _CALLS_A_TURN, _TURN_SECONDS = 16, 256, 0.005
_turn = threading.RLock()


def thread_count() -> int:
    """One thread for each core that we may use. More would only evict each other's blocks from the cache."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def try_to_start(thread: threading.Thread) -> bool:
    """Python 3.12 starts no thread once the main one has ended, though a background save may still be running."""
    try:
        thread.start()
    except RuntimeError:
        return False
    return True


def call_each(function: Callable[..., object], arguments: Sequence[tuple[Any, ...]]) -> None:
    """Make many short calls that each release the GIL, in turns: threads doing so at once only hand it around."""
    if len(arguments) <= _FEW_CALLS:
        for each in arguments:
            function(*each)
        return
    for first in range(0, len(arguments), _CALLS_A_TURN):
        # A turn that lasts longer is waiting for a disk or a network, and need not hold the others up.
        taken = _turn.acquire(timeout=_TURN_SECONDS)
        try:
            for each in arguments[first : first + _CALLS_A_TURN]:
                function(*each)
        finally:
            if taken:
                _turn.release()


def run_tasks(tasks: Sequence[Task], threads: int | None = None) -> None:
    """Run tasks, starting them in order. After a failure none starts, and none is still running when it is raised."""
    count = min(threads or thread_count(), len(tasks))
    if count <= 1:
        for task in tasks:
            task()
        return
    waiting = iter(tasks)
    failures: list[BaseException] = []

    def work(busy: threading.Lock) -> None:
        with busy:
            try:
                while not failures and (task := next(waiting, None)):
                    task()
            except BaseException as failure:
                failures.append(failure)

    locks = [threading.Lock() for _ in range(count)]
    workers = [threading.Thread(target=work, args=(lock,)) for lock in locks]
    try:
        started = list(filter(try_to_start, workers))
        for worker in started:
            worker.join()
        if not started:
            work(locks[0])
    except BaseException as interrupt:
        failures.insert(0, interrupt)
        # Not `join`: before Python 3.13, one that Ctrl-C interrupts marks its thread as ended.
        for lock in locks:
            with lock:
                pass
    if failures:
        raise failures[0]
