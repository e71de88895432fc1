import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import weightport as wp

EXAMPLE = Path(__file__).parents[2] / "examples" / "gencast_trainer.py"


def test_the_example_trains_is_killed_resumes_and_forecasts(tmp_path, corpus, capsys):
    for module in ("haiku", "optax", "xarray"):
        pytest.importorskip(module)
    example = runpy.run_path(str(EXAMPLE))["main"]
    killed, unbroken = tmp_path / "killed", tmp_path / "unbroken"
    (killed / "stats").mkdir(parents=True)
    for file in (corpus / "netcdf").glob("gencast_*.nc"):
        shutil.copyfile(file, killed / "stats" / file.name.removeprefix("gencast_"))
    shutil.copytree(killed, unbroken)

    def arguments(action, project, **training):
        config = wp.load_config(EXAMPLE.with_suffix(".yaml"))
        wp.save_config(config | {"training": config["training"] | training}, tmp_path / "config.yaml")
        return [action, str(project), "--config", str(tmp_path / "config.yaml")]

    command = [sys.executable, EXAMPLE, *arguments("train", killed, steps=10**9)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        losses = [float(trainer.stdout.readline().split()[-1]) for _ in range(4)]
        trainer.kill()
    assert losses[-1] < losses[0]
    latest = wp.CheckpointManager(killed / "run").latest()
    for project in (killed, unbroken):
        example(arguments("train", project, steps=latest + 30))
    assert f"resumed from step {latest}" in capsys.readouterr().out
    assert wp.diff(killed / "run", unbroken / "run").ok

    with pytest.raises(wp.ConfigError, match=r"training\.learning_rate: saved 0\.01, now 0\.5"):
        example(arguments("train", killed, learning_rate=0.5))
    example(arguments("forecast", killed, learning_rate=0.5))
    now, later = map(float, re.findall(r"([\d.]+) K", capsys.readouterr().out))
    assert 0 < now - later < 5
    shutil.copyfile(killed / "stats" / "stddev_by_level.nc", killed / "stats" / "diffs_stddev_by_level.nc")
    with pytest.raises(wp.ConfigError, match=r"data\.stats_digest"):
        example(arguments("forecast", killed))
