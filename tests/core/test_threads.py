import signal
import threading

import pytest

from weightport.core.threads import run_tasks


def test_no_task_outlives_an_interrupt():
    started, released, ended = threading.Barrier(2), threading.Event(), []

    def interrupt(*_):
        threading.Timer(0.2, released.set).start()
        raise KeyboardInterrupt

    def slow():
        started.wait()
        released.wait()
        ended.append(True)

    def quick():
        started.wait()
        threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, signal.SIGUSR1)).start()

    before = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            run_tasks([slow, quick], threads=2)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert ended


def test_no_task_starts_after_a_failure():
    ran = []
    with pytest.raises(ZeroDivisionError):
        run_tasks([lambda: ran.append(0), lambda: 1 / 0, lambda: ran.append(2)], threads=1)
    assert ran == [0]


def test_the_caller_does_the_work_where_no_thread_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    ran = []
    run_tasks([lambda: ran.append(0), lambda: ran.append(1)], threads=2)
    assert ran == [0, 1]
