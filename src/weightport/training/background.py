"""A save on its own thread."""

import atexit
import threading
from collections.abc import Callable


class BackgroundSave:
    """The interpreter waits for it at exit, and prints a failure that nobody collected."""

    def __init__(self, save: Callable[[], None], step: int) -> None:
        self._step = step
        self._failure: BaseException | None = None
        # Before Python 3.13, a Ctrl-C in `Thread.join` marks the thread as ended while it still runs.
        self._ended = threading.Event()
        threading.Thread(target=self._run, args=(save,), name=f"weightport-step-{step}", daemon=False).start()

    def _run(self, save: Callable[[], None]) -> None:
        try:
            save()
        except BaseException as failure:
            failure.add_note(f"This happened while step {self._step} was being saved in the background.")
            self._failure = failure
            atexit.register(self.result)
        finally:
            self._ended.set()

    def result(self) -> None:
        """Wait for the end, and raise a failure that has not been raised yet."""
        self._ended.wait()
        failure, self._failure = self._failure, None
        if failure is not None:
            atexit.unregister(self.result)
            raise failure
