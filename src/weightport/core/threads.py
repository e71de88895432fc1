"""The one thread pool. NumPy, hashing and file calls release the GIL, so threads overlap them."""

import os
import threading
from collections.abc import Callable, Sequence

Task = Callable[[], object]

MAX_THREADS = 16


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # One more than the cores, so that none idles while a thread waits for the disk.
    return min(cores + 1, MAX_THREADS)


def run_tasks(tasks: Sequence[Task], threads: int | None = None) -> None:
    """Run tasks, starting them in order. After a failure none starts, and none is still running when it is raised."""
    if len(tasks) == 1:
        tasks[0]()
        return
    waiting = iter(tasks)
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures and (task := next(waiting, None)):
                task()
        except BaseException as failure:
            failures.append(failure)

    workers = [threading.Thread(target=work) for _ in range(min(threads or thread_count(), len(tasks)))]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    except BaseException as interrupt:
        failures.insert(0, interrupt)
        for worker in filter(threading.Thread.is_alive, workers):
            worker.join()
    if failures:
        raise failures[0]
