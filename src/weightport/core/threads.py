"""The one thread pool. NumPy, hashing and file calls release the GIL, so threads overlap them.

`concurrent.futures` would cost a tenth of the command's start-up, and keeps starting tasks after one has failed.
"""

import os
import threading
from collections.abc import Callable, Sequence

Task = Callable[[], object]

MAX_THREADS = 16


def thread_count() -> int:
    """One thread for each core that we may use. More would only evict each other's blocks from the cache."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MAX_THREADS)


def run_tasks(tasks: Sequence[Task], threads: int | None = None) -> None:
    """Run tasks, starting them in order. After a failure none starts, and none is still running when it is raised."""
    if len(tasks) == 1:
        tasks[0]()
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

    locks = [threading.Lock() for _ in range(min(threads or thread_count(), len(tasks)))]
    workers = [threading.Thread(target=work, args=(lock,)) for lock in locks]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    except BaseException as interrupt:
        failures.insert(0, interrupt)
        # Not `join`: before Python 3.13, one that Ctrl-C interrupts marks its thread as ended.
        for lock in locks:
            with lock:
                pass
    if failures:
        raise failures[0]
