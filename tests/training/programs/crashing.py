"""Kills saving processes, and checks what they leave. It forks, so it runs apart from the frameworks' threads."""

import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import weightport as wp

CALLS = ("pwrite", "fsync", "rename", "replace", "mkdir", "unlink", "rmdir")
NOBODY = 65534


def state(value):
    return {"large": np.full(1_200_000, value, np.float32), "small": np.full(3, value), "value": value}


def values(folder):
    """The value in each step, all of which must be whole."""
    manager = wp.CheckpointManager(folder)
    found = {step: manager.restore(step).state for step in manager.steps()}
    assert all(
        (each["large"] == each["value"]).all() and (each["small"] == each["value"]).all() for each in found.values()
    )
    return {step: each["value"] for step, each in found.items()}


def forked(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
        os._exit(0)
    finally:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def keep_saving(folder, acknowledgements, background):
    manager = wp.CheckpointManager(folder, keep=1)
    for step in itertools.count(manager.latest() + 1):
        manager.save(step, state(step), background=background)
        manager.wait()
        os.write(acknowledgements, b"%d\n" % step)


def kill_at_random(folder):
    manager, chance = wp.CheckpointManager(folder, keep=1), random.Random(0)
    manager.save(0, state(0))
    start = time.perf_counter()
    manager.save(1, state(1))
    duration = time.perf_counter() - start
    latest, interrupted = 1, 0
    for attempt in range(100):
        reader, writer = os.pipe()
        pid = forked(keep_saving, folder, writer, attempt % 2)
        os.close(writer)
        time.sleep(chance.uniform(0, 3 * duration))
        os.kill(pid, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(pid, 0)[1])
        with open(reader, "rb") as acknowledged:
            latest = max([latest, *map(int, acknowledged)])
        found = values(folder)
        assert max(found) in (latest, latest + 1) and list(found) == list(found.values())
        latest = max(found)
        interrupted += len(os.listdir(folder)) > len(found)
    assert interrupted
    manager.save(latest + 1, state(0))
    assert os.listdir(folder) == [f"checkpoint_{latest + 1}"]


def save_until(call, folder, step):
    counter = itertools.count()

    def dying(original):
        return lambda *args, **options: os._exit(9) if next(counter) == call else original(*args, **options)

    for name in CALLS:
        setattr(os, name, dying(getattr(os, name)))
    wp.CheckpointManager(folder, keep=1).save(step, state(-1), config={"a": 1}, overwrite=True)


def kill_at_every_call(root):
    for step in (10, 9):
        for call in itertools.count():
            manager = wp.CheckpointManager(folder := root / f"{step}-{call}", keep=1)
            manager.save(9, state(9))
            status = os.waitstatus_to_exitcode(os.waitpid(forked(save_until, call, folder, step), 0)[1])
            assert status in (0, 9)
            assert values(folder) in ({9: 9}, {9: 9, step: -1}, {step: -1})
            if status == 0:
                assert call > 15 and values(folder) == {step: -1}
                break
            manager.save(10, state(10), overwrite=10 in manager.steps())
            assert os.listdir(folder) == ["checkpoint_10"]
            manager.delete(10)


def contend(folder, writer):
    manager = wp.CheckpointManager(folder, keep=2, keep_every=5)
    for step in range(12):
        try:
            manager.save(step, state(100 * writer + step))
        except wp.StorageError as error:
            assert "already has step" in str(error)
        else:
            (folder / f"acknowledged-{step}").open("x").write(str(100 * writer + step))


def race(folder):
    writers = [forked(contend, folder, writer) for writer in range(3)]
    assert [os.waitpid(pid, 0)[1] for pid in writers] == [0] * 3
    assert values(folder) == {step: int((folder / f"acknowledged-{step}").read_text()) for step in (0, 5, 10, 11)}


def fill_the_disk(folder):
    """`folder` has room for one state, but not for two."""
    manager = wp.CheckpointManager(folder, keep=1)
    manager.save(1, state(1))
    for background in (False, True):
        try:
            manager.save(2, state(2), background=background)
            manager.wait()
        except wp.StorageError as error:
            print(error)
        assert os.listdir(folder) == ["checkpoint_1"] and values(folder) == {1: 1}


def lack_permission(folder):
    manager = wp.CheckpointManager(folder, keep=1)
    manager.save(1, state(1))
    assert values(folder) == {1: 1}  # This also imports all that is needed, while the modules can still be read.
    folder.chmod(0o555)
    if os.getuid() == 0:
        os.setuid(NOBODY)
    for refused in (lambda: manager.save(2, state(2)), lambda: manager.delete(1)):
        with pytest.raises(wp.StorageError, match=f"{folder.name}.*Permission denied"):
            refused()
    assert values(folder) == {1: 1}


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
