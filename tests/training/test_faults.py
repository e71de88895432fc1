import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import weightport as wp
from weightport.storage import system

CRASHING = Path(__file__).parent / "programs" / "crashing.py"

posix_only = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs POSIX's fork, signals and permissions")


def state(value):
    return {"w": np.full(100, value, np.float32), "b": np.full(50, value), "value": value}


def values(manager):
    return {step: manager.restore(step).state["value"] for step in manager.steps()}


@posix_only
@pytest.mark.parametrize("scenario", ["kill_at_random", "kill_at_every_call", "race"])
def test_no_acknowledged_step_is_lost_and_no_partial_one_is_seen(tmp_path, scenario):
    subprocess.run([sys.executable, CRASHING, scenario, tmp_path], check=True)


def test_a_full_disk_costs_only_the_new_step(tmp_path):
    def on_a_small_disk(*command):
        mount = 'mount -t tmpfs -o size=7m tmpfs "$0" && exec "$@"'
        return subprocess.run(["unshare", "-rm", "sh", "-c", mount, tmp_path, *command], capture_output=True, text=True)

    if not shutil.which("unshare") or on_a_small_disk("true").returncode:
        pytest.skip("a private, small file system needs Linux's user namespaces")
    done = on_a_small_disk(sys.executable, CRASHING, "fill_the_disk", tmp_path)
    assert (done.stderr, done.stdout.count("No space left")) == ("", 2)


@posix_only
@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("step", [10, 9])
def test_a_failure_at_any_write_sync_or_rename_is_raised_and_loses_nothing(tmp_path, step, lasting):
    def failing(original):
        def call(*args, **options):
            if (number := next(counter)) == first or (lasting and number > first):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original(*args, **options)

        return call

    for first in itertools.count():
        manager, counter = wp.CheckpointManager(tmp_path / str(first), keep=1), itertools.count()
        manager.save(9, state(9))
        try:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(system, "write_at", failing(system.write_at))
                for name in ("ftruncate", "fsync", "rename", "replace", "mkdir"):
                    patch.setattr(os, name, failing(getattr(os, name)))
                manager.save(step, state(-1), config={"a": 1}, overwrite=True, background=first % 2 == 1)
                manager.wait()
        except wp.StorageError as error:
            assert str(manager.folder) in str(error) and "No space left" in str(error)
        else:
            assert 10 < next(counter) <= first, "a failure was swallowed"
            break
        assert values(manager) in ({9: 9}, {9: 9, step: -1}, {step: -1})
        manager.save(11, state(11))
        assert os.listdir(manager.folder) == ["checkpoint_11"]


@posix_only
def test_a_step_is_durable_before_it_is_seen_and_before_the_old_one_goes(tmp_path, monkeypatch):
    manager = wp.CheckpointManager(tmp_path, keep=1)
    manager.save(1, state(1))
    events, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: events.append((os.fstat(fd).st_ino, manager.steps())) or fsync(fd))
    manager.save(2, state(2), config={"a": 1})
    step = tmp_path / "checkpoint_2"
    assert all((path.stat().st_ino, [1]) in events for path in (step, *step.iterdir()))
    assert (tmp_path.stat().st_ino, [1, 2]) in events


def test_every_flipped_bit_is_caught_and_named(tmp_path):
    manager, chance = wp.CheckpointManager(tmp_path), random.Random(0)
    manager.save(1, state(1))
    manager.save(2, state(2), config={"rate": 1e-5, "name": "é"}, metrics={"loss": 0.25})
    for path in sorted((tmp_path / "checkpoint_2").iterdir()):
        clean = path.read_bytes()
        for bit in chance.sample(range(8 * len(clean)), 200):
            damaged = bytearray(clean)
            damaged[bit // 8] ^= 1 << bit % 8
            path.write_bytes(damaged)
            with pytest.raises(wp.FormatError, match=f"checkpoint_2.{path.name}") as error:
                [manager.verify, manager.restore, lambda: wp.verify(tmp_path)][bit % 3]()
            if path.suffix == ".safetensors" and (from_end := len(clean) - bit // 8) <= 800:
                assert ("'w'" if from_end <= 400 else "'b'") in str(error.value)
        path.write_bytes(clean)
    manager.verify()


@pytest.mark.parametrize("name", ["weightport.json", "config.json", "state.safetensors"])
def test_a_step_that_lost_a_file_is_reported_and_not_skipped(tmp_path, name):
    manager = wp.CheckpointManager(tmp_path)
    for step in (1, 2):
        manager.save(step, state(step), config={"a": 1})
    (tmp_path / "checkpoint_2" / name).unlink()
    with pytest.raises(wp.NotFoundError, match=name):
        manager.restore()
    with pytest.raises(wp.WeightportError, match="no checkpoint" if name.startswith("state") else name):
        wp.verify(tmp_path)
    assert manager.restore(1).state["value"] == 1
    manager.save(2, state(3), overwrite=True)
    assert values(manager) == {1: 1, 2: 3}


def test_files_from_another_step_are_refused(tmp_path):
    manager = wp.CheckpointManager(tmp_path)
    for step in (1, 2):
        manager.save(step, state(step))
    shutil.copy(tmp_path / "checkpoint_1" / "state.safetensors", tmp_path / "checkpoint_2")
    with pytest.raises(wp.FormatError, match="not from step 2"):
        manager.restore()
    shutil.copytree(tmp_path / "checkpoint_1", tmp_path / "checkpoint_3")
    with pytest.raises(wp.FormatError, match="holds step 1"):
        manager.restore()


def test_a_newer_format_is_refused_and_never_pruned(tmp_path):
    manager = wp.CheckpointManager(tmp_path, keep=1)
    manager.save(1, state(1))
    record = tmp_path / "checkpoint_1" / "weightport.json"
    record.write_text(record.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(wp.FormatError, match="newer weightport"):
        manager.restore()
    manager.save(2, state(2))
    assert manager.steps() == [1, 2]


@pytest.mark.parametrize(("owner", "name"), [(os, "listdir"), (os, "open")])
def test_a_reader_gets_the_new_step_when_the_latest_is_pruned_under_it(tmp_path, monkeypatch, owner, name):
    writer, original = wp.CheckpointManager(tmp_path, keep=1), getattr(owner, name)
    writer.save(1, state(1))

    def overtaken(*args):
        found = original(*args)
        monkeypatch.undo()
        writer.save(2, state(2))
        return found

    monkeypatch.setattr(owner, name, overtaken)
    assert wp.CheckpointManager(tmp_path).restore().state["value"] == 2


def test_a_state_that_has_left_its_step_verifies_without_the_record(tmp_path):
    wp.CheckpointManager(tmp_path).save(1, state(1))
    wp.convert(tmp_path, export := tmp_path / "export" / "checkpoint_1")
    assert wp.verify(export).ok
    assert wp.verify(shutil.copy(tmp_path / "checkpoint_1" / "state.safetensors", tmp_path / "export")).ok


@posix_only
@pytest.mark.parametrize("background", [False, True])
def test_after_ctrl_c_a_step_is_whole_or_leaves_no_trace(tmp_path, monkeypatch, background):
    manager, write_at, is_waiting = wp.CheckpointManager(tmp_path, keep=1), system.write_at, threading.Event()
    manager.save(1, state(1))

    def interrupted(*args):
        monkeypatch.undo()
        is_waiting.wait()
        time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        return write_at(*args)

    monkeypatch.setattr(system, "write_at", interrupted)
    with pytest.raises(KeyboardInterrupt):
        if background:
            manager.save(2, state(2), background=True)
        is_waiting.set()
        manager.wait() if background else manager.save(2, state(2))
    manager.wait()
    assert os.listdir(tmp_path) == [f"checkpoint_{2 if background else 1}"]


def test_a_save_from_a_signal_handler_does_not_wait_for_the_one_it_interrupted(tmp_path, monkeypatch):
    manager = wp.CheckpointManager(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(wp.StorageError, match="signal handler"):
        patch.setattr(os, "fsync", lambda _: manager.save(2, state(2)))
        manager.save(1, state(1))
    manager.save(2, state(2))
    assert os.listdir(tmp_path) == ["checkpoint_2"]


@posix_only
def test_a_read_only_folder_restores_and_refuses_changes():
    with tempfile.TemporaryDirectory() as folder:  # No other user may enter `tmp_path`.
        subprocess.run([sys.executable, CRASHING, "lack_permission", folder], check=True)
