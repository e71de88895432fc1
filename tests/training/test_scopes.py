import copy
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import weightport as wp
from weightport.training import check_config, preset

SCOPES = {"inference": ["model"], "resume": ["model", "training.seed", "parallel.devices"]}
CONFIG = {
    "model": {"sizes": (1, 2), "names": {1: "a", None: "b"}, "most": math.inf, "odd": math.nan},
    "training": {"seed": 0, "steps": 10},
    "parallel": {"devices": 1},
}


def changed(**sections):
    return {name: section | sections.get(name, {}) for name, section in CONFIG.items()}


def test_a_trip_through_json_is_no_mismatch(tmp_path):
    wp.save_config(CONFIG, tmp_path / "run.json")
    reread = wp.load_config(tmp_path / "run.json")
    assert reread["model"]["sizes"] == [1, 2]
    check_config(CONFIG, reread)
    check_config(reread, CONFIG, SCOPES)


def test_every_mismatch_is_listed_with_both_values():
    current = changed(model={"sizes": [1, 3, 4], "new": True}, training={"seed": 7, "steps": 99})
    with pytest.raises(wp.ConfigError, match="in the scope 'resume'") as error:
        check_config(CONFIG, current, SCOPES)
    assert str(error.value).splitlines()[1:-1] == [
        "  model.sizes.1: saved 2, now 3",
        "  model.sizes.2: saved absent, now 4",
        "  model.new: saved absent, now True",
        "  training.seed: saved 0, now 7",
    ]


def test_a_scope_ignores_what_it_does_not_list():
    current = changed(training={"seed": 7}) | {"model_name": "other"}
    check_config(CONFIG, current, SCOPES, "inference")
    with pytest.raises(wp.ConfigError, match="model_name: saved absent"):
        check_config(CONFIG, current)


@pytest.mark.parametrize("value", [False, "0", None, [0], 1e-9])
def test_a_value_of_another_kind_differs(value):
    with pytest.raises(wp.ConfigError, match=r"training\.seed"):
        check_config(CONFIG, changed(training={"seed": value}), SCOPES)


def test_defaults_stand_in_for_an_absent_section_and_change_no_config():
    old = {name: section for name, section in CONFIG.items() if name != "parallel"}
    defaults = {"parallel": {"devices": 1}}
    check_config(old, CONFIG, SCOPES, defaults=defaults)
    with pytest.raises(wp.ConfigError, match=r"parallel\.devices: saved 1, now 8"):
        check_config(old, changed(parallel={"devices": 8}), SCOPES, defaults=defaults)
    assert "parallel" not in old


@pytest.mark.parametrize(
    ("scopes", "scope", "message"),
    [
        (SCOPES, "resum", "no scope 'resum'. The scopes are: inference, resume"),
        (None, "resume", "no scope 'resume'"),
        ({"resume": ["training.sead"]}, None, r"training\.sead: absent from both"),
        ({"resume": "model"}, None, "must be a list"),
    ],
)
def test_a_check_that_could_not_fail_is_an_error(scopes, scope, message):
    with pytest.raises(wp.ConfigError, match=message):
        check_config(CONFIG, CONFIG, scopes, scope)


GENCAST = {
    "model": {"latent_size": 512},
    "sampler": {"churn_max_noise_level": math.inf},
    "data": dict.fromkeys(
        ["stats_dir", "static_dir", "precipitation_interval_hours", "data_dir", "train_years", "train_stride"], 1
    ),
    "training": dict.fromkeys(["learning_rate", "betas", "epsilon", "seed", "steps"], 1),
}


@pytest.mark.parametrize("path", preset("gencast")["scopes"]["resume"])
def test_the_gencast_scopes_guard_each_of_their_paths(path):
    current = copy.deepcopy(GENCAST)
    section, _, key = path.partition(".")
    current.setdefault(section, {})[key or "extra"] = 2
    with pytest.raises(wp.ConfigError, match=path):
        check_config(GENCAST, current, "gencast")
    if section in ("model", "sampler") or key.startswith(("stat", "precipitation")):
        with pytest.raises(wp.ConfigError, match=path):
            check_config(GENCAST, current, "gencast", "inference")
    else:
        check_config(GENCAST, current, "gencast", "inference")


def test_a_gencast_config_without_parallel_counts_as_one_device():
    parallel = {"mode": "single", "num_devices": 1, "global_batch_size": 1, "axis_name": "devices"}
    check_config(GENCAST, GENCAST | {"parallel": parallel}, "gencast")


def test_the_manager_checks_the_config_before_it_opens_the_state(tmp_path):
    manager = wp.CheckpointManager(tmp_path, scopes=SCOPES)
    config = changed(model={"odd": 0})
    manager.save(1, {"w": np.ones(2)}, config=config)
    assert manager.restore(config=changed(model={"odd": 0}, training={"steps": 20})).config == config
    (tmp_path / "checkpoint_1" / "state.safetensors").write_bytes(b"")
    with pytest.raises(wp.ConfigError, match=r"(?s)checkpoint_1 in the scope 'inference'.*saved 0, now 1"):
        manager.restore(config=changed(model={"odd": 1}), scope="inference")
    with pytest.raises(wp.ConfigError, match="no scope 'other'"):
        manager.restore(scope="other")
    with pytest.raises(wp.ConfigError, match="nothing to check"):
        manager.restore(scope="resume")


@pytest.mark.parametrize(
    ("platform", "environment", "chosen"),
    [
        ("auto", {}, None),
        ("GPU", {}, "gpu"),
        ("gpu", {"JAX_PLATFORM_NAME": "cpu"}, "cpu"),
        ("gpu", {"JAX_PLATFORMS": "cpu"}, None),
    ],
)
def test_the_environment_wins_over_the_configs_platform(monkeypatch, platform, environment, chosen):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.delitem(sys.modules, "jax", raising=False)
    wp.training.choose_jax_platform(platform)
    assert os.environ.get("JAX_PLATFORM_NAME") == chosen


def test_the_platform_can_be_chosen_after_jax_is_imported():
    pytest.importorskip("jax")
    code = "import jax, weightport as wp; wp.training.choose_jax_platform('imaginary'); jax.devices()"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "imaginary" in done.stderr.strip().splitlines()[-1]


def test_a_platform_that_comes_too_late_is_an_error(monkeypatch):
    pytest.importorskip("jax").devices()
    monkeypatch.setattr(os, "environ", {})
    with pytest.raises(wp.ConfigError, match="comes too late"):
        wp.training.choose_jax_platform("imaginary")
