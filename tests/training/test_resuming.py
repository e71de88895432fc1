import signal
import subprocess
import sys

import pytest

import weightport as wp
from tests.training.programs import training


@pytest.mark.parametrize("framework", training.TRAINERS)
def test_a_run_that_is_killed_and_resumed_ends_bit_identical(tmp_path, framework):
    pytest.importorskip(framework)
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"

    def train(folder, killed_at=0):
        # Every run in a process of its own: torch's rounding depends on the thread count that a process starts with.
        return subprocess.run([sys.executable, training.__file__, framework, folder, str(killed_at)]).returncode

    assert train(killed, killed_at=4) == -signal.SIGKILL
    assert wp.CheckpointManager(killed).steps() == [2, 3]
    assert train(killed) == train(unbroken) == 0
    assert wp.diff(killed, unbroken).ok
    assert wp.open(killed).extras == wp.open(unbroken).extras
    assert not wp.diff(killed / "checkpoint_5", unbroken / "checkpoint_6").ok
