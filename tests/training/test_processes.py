import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import weightport as wp


def run_job(program, action, folder, count):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, Path(__file__).parent / "programs" / program, action, folder]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "XLA_FLAGS": ""}
    processes = [subprocess.Popen([*command, *map(str, (i, count, port))], env=environment) for i in range(count)]
    try:
        # The others would wait long for one that has failed.
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.05)
        assert statuses == [0] * count
    finally:
        for process in processes:
            process.kill()


def test_jax_processes_write_each_shard_once_and_other_devices_restore_them(tmp_path, command):
    pytest.importorskip("jax")
    from tests.training.programs.jax_job import ARRAYS

    run_job("jax_job.py", "save", run := tmp_path / "run", 2)
    assert sorted(os.listdir(run)) == ["checkpoint_2", "checkpoint_3"]
    assert wp.CheckpointManager(tmp_path / "alone").restore().state == {"index": 1}
    assert wp.diff(run, ARRAYS).ok
    assert wp.open(run).extras == {"epoch": 3, "position": {0: 10, 1: 11}}
    files = sorted((run / "checkpoint_3").glob("*.safetensors"))
    sizes = [wp.open(file).nbytes for file in files]
    assert sum(sizes) == sum(array.nbytes for array in ARRAYS.values()) and min(sizes) > 0
    np.testing.assert_array_equal(wp.open(files[1])["rows[9:12,0:6]"], ARRAYS["rows"][9:])
    command("convert", run, tmp_path / "whole", "--max-shard-size", "300")
    assert wp.diff(tmp_path / "whole", ARRAYS).ok

    run_job("jax_job.py", "restore", run, 1)
    assert wp.diff(run / "checkpoint_4" / "state.safetensors", ARRAYS).ok

    shutil.copy(run / "checkpoint_2" / files[0].name, files[0])
    with pytest.raises(wp.FormatError, match="from different steps"):
        wp.CheckpointManager(run).restore(3)
    files[1].unlink()
    with pytest.raises(wp.NotFoundError, match="only 1 of 2"):
        wp.open(run / "checkpoint_3")


def test_an_fsdp_job_resumes_on_fewer_processes_and_on_one(tmp_path):
    pytest.importorskip("torch")
    from tests.training.programs import torch_job

    run_job("torch_job.py", "save", run := tmp_path / "run", 3)
    assert os.listdir(run) == ["checkpoint_1"]
    assert wp.open(run)["model.0.weight"].shape == (7, 4)
    run_job("torch_job.py", "restore", run, 2)
    torch_job.restore(run, 0)
