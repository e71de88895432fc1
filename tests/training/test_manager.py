import collections
import dataclasses
import enum
import json
import math
import os
import random
import re
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightport as wp
from weightport.storage import system
from weightport.storage.files import LocalFile


def state(value):
    return {"params": {"w": np.full((2, 3), value, np.float32)}, "epoch": value}


@pytest.fixture
def manager(tmp_path):
    with wp.CheckpointManager(tmp_path / "run") as made:
        yield made


def test_a_step_is_ordinary_safetensors_and_json(manager, command):
    config = {"sizes": (1, 2), "names": {1: "a"}, "most": math.inf}
    manager.save(3, state(3), config=config, metrics={"loss": np.float32(0.5)})
    folder = manager.folder / "checkpoint_3"
    assert sorted(os.listdir(folder)) == ["config.json", "state.safetensors", "weightport.json"]
    assert os.listdir(manager.folder) == ["checkpoint_3"]
    assert pytest.importorskip("safetensors.numpy").load_file(folder / "state.safetensors")["params.w"][0, 0] == 3
    assert json.loads((folder / "config.json").read_text()) == {"sizes": [1, 2], "names": {"1": "a"}, "most": math.inf}
    assert json.loads((folder / "weightport.json").read_text())["metrics"] == {"loss": 0.5}
    assert "params.w" in command("inspect", manager.folder).output
    assert wp.load(manager.folder, state(0)["params"], subtree="params")[0]["w"][0, 0] == 3
    restored = manager.restore()
    assert (restored.step, restored.config, restored.metrics) == (3, config, {"loss": 0.5})


keys = st.text("ab/[]", min_size=1, max_size=2) | st.integers(-1, 2)
arrays = st.builds(
    lambda shape, dtype: np.arange(math.prod(shape)).reshape(shape).astype(dtype),
    st.lists(st.integers(0, 3), max_size=2),
    st.sampled_from([np.float32, ml_dtypes.bfloat16, np.int64, np.bool_]),
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.binary(max_size=2)
any_trees = st.recursive(
    arrays | scalars,
    lambda inner: (lists := st.lists(inner, max_size=3)) | lists.map(tuple) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)


def spelt(tree):
    if isinstance(tree, dict):
        return {key: spelt(child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(spelt, tree))
    return f"{tree.dtype} {tree.shape} {tree.tobytes()}" if isinstance(tree, np.ndarray) else repr(tree)


def zeroed(tree):
    if isinstance(tree, dict):
        return {key: zeroed(child) for key, child in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(zeroed, tree))
    return np.zeros_like(tree) if isinstance(tree, np.ndarray) else 0


@given(tree=any_trees, background=st.booleans())
def test_any_tree_comes_back(tmp_path_factory, tree, background):
    with wp.CheckpointManager(tmp_path_factory.mktemp("run")) as manager:
        manager.save(0, tree, background=background)
        assert spelt(manager.restore().state) == spelt(tree)
        assert spelt(manager.restore(like=zeroed(tree)).state) == spelt(tree)


def test_the_templates_classes_come_back(manager):
    class Phase(enum.Enum):
        WARM, MAIN = "warm", "main"

    @dataclasses.dataclass(frozen=True)
    class Progress:
        phase: Phase
        shard: Path
        losses: list
        best: float | None
        total: np.float32

    Pair = collections.namedtuple("Pair", "first second")
    saved = Pair(Progress(Phase.MAIN, Path("b"), [0.5, {"a": 1}], 0.5, np.float32(2)), collections.OrderedDict(a=1))
    manager.save(1, saved)
    fresh = Pair(Progress(Phase.WARM, Path("a"), [], None, np.float32(0)), collections.OrderedDict(a=0))
    assert repr(manager.restore(like=fresh).state) == repr(saved)
    assert fresh.first.losses == []


def test_generators_and_objects_with_a_state_dict_go_on_where_they_were(manager):
    class Buffer:
        rows = np.zeros((0, 2))

        def state_dict(self):
            return {"rows": self.rows}

        def load_state_dict(self, state):
            self.rows = state["rows"]

    def make(seed):
        return [np.random.default_rng(seed), np.random.RandomState(seed), random.Random(seed), Buffer()]

    saved, fresh = make(1), make(2)
    saved[3].rows = np.ones((5, 2))
    manager.save(1, saved)
    assert manager.restore(like=fresh).state == fresh
    assert [each.random() for each in fresh[:3]] == [each.random() for each in saved[:3]]
    assert fresh[3].rows.tolist() == saved[3].rows.tolist()
    with pytest.raises(wp.LoadError, match="from PCG64, but the template has MT19937"):
        manager.restore(like=[np.random.Generator(np.random.MT19937()), *fresh[1:]])


def test_the_modules_random_and_numpy_random_stand_for_their_global_generators(manager):
    manager.save(1, generators := [random, np.random])
    draws = [each.random() for each in generators]
    assert [each.random() for each in manager.restore(like=generators).state] == draws


def histories(length):
    return {
        "losses": [0.5] * length,
        "by_name": collections.defaultdict(list, {f"loss {i}": [0.5] for i in range(length)}),
        "counts": collections.Counter(range(length)),
        "scalars": [{"loss": np.array(i)} for i in range(length)],
        "window": collections.deque([np.ones(2)] * length, maxlen=3),
    }


@pytest.mark.parametrize(("saved", "fresh"), [(2, 0), (4, 1), (1, 2), (0, 2)])
def test_a_history_takes_the_saved_length(manager, saved, fresh):
    manager.save(1, histories(saved))
    restored = manager.restore(like=(like := histories(fresh))).state
    assert repr(restored) == repr(histories(saved))
    assert len(like["losses"]) == len(like["counts"]) == fresh


def test_none_and_empty_containers_take_what_was_saved_unless_it_is_to_stay_unused(manager):
    manager.save(1, saved := {"best": {"w": np.ones(2), "step": 1}, "mean": np.ones(2), "samples": [np.ones(2)]})
    like = {"best": None, "mean": None, "samples": []}
    assert spelt(manager.restore(like=like).state) == spelt(saved)
    assert manager.restore(like=like, allow_missing="best", allow_unused="best").state["best"] is None


def test_a_list_of_layers_does_not_grow(manager):
    manager.save(1, {"layers": [np.ones(2)] * 2})
    with pytest.raises(wp.LoadError, match=r"layers\.1"):
        manager.restore(like={"layers": [np.ones(2)]})


def test_a_value_that_the_templates_enum_has_lost_is_a_mismatch(manager):
    manager.save(1, {"phase": "warm"})
    with pytest.raises(wp.LoadError, match="'warm', which is no Phase"):
        manager.restore(like={"phase": enum.Enum("Phase", {"MAIN": "main"}).MAIN})


@pytest.mark.parametrize("background", [False, True])
def test_what_would_need_pickling_is_refused_by_name(manager, background):
    with pytest.raises(wp.FormatError, match=r"'hooks\.0' is a function"):
        manager.save(1, {"w": np.ones(1), "hooks": [state]}, background=background)
    assert manager.steps() == []


def test_every_mismatch_names_its_path(manager):
    ones = np.ones(2, np.float32)
    manager.save(1, {"shape": ones, "dtype": ones, "array": ones, "text": "a", "old": {"w": ones, "n": 1}, "e": 1})
    like = {"shape": ones[:1], "dtype": np.ones(2, np.float16), "array": 0, "text": ones, "new": [ones, 0]}
    with pytest.raises(wp.LoadError, match="checkpoint_1 does not fit") as error:
        manager.restore(like=like | {"e": ()})
    for part in (
        "int, but the template has an empty tuple:\n  e",
        "shape [2], but the template has [1]:\n  shape",
        "float32, but the template has float16 (cast=True converts):\n  dtype",
        "an array, but the template has 0:\n  array",
        "str, but the template has an array:\n  text",
        "not saved (allow_missing= keeps the template's):\n  new.{0,1}",
        "restores a part):\n  old.n\n  old.w",
    ):
        assert part in str(error.value)


def test_mismatches_can_be_allowed_by_name(manager):
    manager.save(1, state(1e6))
    like = {"params": {"w": np.zeros((2, 3)), "b": np.ones(1)}}
    found = manager.restore(like=like, allow_missing="*.b", allow_unused=["epoch"], cast=True).state["params"]
    assert (found["w"].dtype, found["w"][0, 0], found["b"][0]) == (np.float64, 1e6, 1)
    with pytest.raises(wp.CastError, match="'w'"):
        manager.restore(like={"w": np.zeros((2, 3), np.float16)}, subtree="params", cast=True)
    with pytest.raises(wp.LoadError, match="has nothing"):
        manager.restore(like={"other": np.zeros(1)}, allow_missing="*", allow_unused="*")


def test_a_subtree_is_read_without_the_rest(manager, monkeypatch):
    manager.save(1, state(1) | {"moments": np.ones(1 << 20), "data": {"position": 7}})
    read, original = [], LocalFile._read
    monkeypatch.setattr(LocalFile, "_read", lambda *args: read.append(count := original(*args)) or count)
    assert manager.restore(subtree="params", like=state(0)["params"]).state["w"][0, 0] == 1
    assert manager.restore(subtree="params.w").state.shape == (2, 3)
    assert manager.restore(subtree="data").state == {"position": 7}
    assert manager.restore(subtree="data.position", like=0).state == 7
    assert 0 < sum(read) < 50_000
    with pytest.raises(wp.LoadError, match="'param'"):
        manager.restore(subtree="param")


def test_a_recipe_restores_into_a_refactored_model_with_params_from_the_saved_config(manager):
    weight = np.arange(12.0).reshape(4, 3)
    manager.save(1, {"params": {"fc": weight}, "moments": ({"fc": -weight}, ()), "epoch": 5}, config={"heads": 2})
    rule = {"from": "{part...}.fc", "to": "{part...}.attention", "ops": [{"rearrange": "(heads d) i -> i heads d"}]}
    recipe = {"params": {"heads": {"config": "heads"}}, "rules": [rule]}
    zeros = {"attention": np.zeros((3, 2, 2))}
    found = manager.restore(like={"params": zeros, "moments": (zeros, ()), "epoch": 0}, recipe=recipe).state
    np.testing.assert_array_equal(found["moments"][0]["attention"], -weight.T.reshape(3, 2, 2))
    assert found["epoch"] == 5
    plain = manager.restore(recipe=recipe).state
    assert (plain["params"]["attention"].shape, plain["epoch"]) == ((3, 2, 2), 5)


def test_retention_goes_by_number_and_never_deletes_what_it_just_wrote(tmp_path):
    manager = wp.CheckpointManager(tmp_path, keep=2)
    for step in (8, 9, 10):
        for path in tmp_path.rglob("*"):
            os.utime(path, (0, 0))
        manager.save(step, state(step))
    assert (manager.steps(), manager.latest(), manager.restore().step) == ([9, 10], 10, 10)
    for step in (1, 10):
        with pytest.raises(wp.StorageError, match="already has step 10"):
            manager.save(step, state(0))
    manager.save(10, state(-10), overwrite=True)
    manager.save(1, state(1), overwrite=True)
    assert [manager.restore(step).state["epoch"] for step in manager.steps()] == [1, 9, -10]
    manager.delete(10)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint_1", "checkpoint_9"]


@pytest.mark.parametrize(("mode", "best", "kept"), [("min", 2, [2, 3, 5, 8, 9]), ("max", 1, [1, 5, 6, 8, 9])])
def test_the_last_every_nth_and_best_are_kept_across_restarts(tmp_path, mode, best, kept):
    for step, loss in enumerate([9, 1, 2, math.nan, 5, 8, None, 2, 3], start=1):
        manager = wp.CheckpointManager(tmp_path, keep=2, keep_every=5, keep_best=2, best_metric="loss", best_mode=mode)
        manager.save(step, state(step), metrics={"loss": loss})
    assert (manager.steps(), manager.best()) == (kept, best)
    with pytest.raises(wp.ConfigError, match="lack 'loss'"):
        manager.save(10, state(10), metrics={"los": 0})


def test_what_others_wrote_is_neither_counted_nor_pruned_nor_replaced(tmp_path):
    wp.save(state(0), tmp_path / "checkpoint_1" / "state.safetensors")
    (tmp_path / "checkpoint_50").write_bytes(b"flax")
    (tmp_path / "checkpoint_4").mkdir()
    manager = wp.CheckpointManager(tmp_path, keep=1)
    assert (manager.steps(), manager.latest()) == ([], None)
    with pytest.raises(wp.NotFoundError, match="holds no step"):
        manager.restore()
    for step in (3, 4):
        manager.save(step, state(step))
    for step in (1, 50):
        with pytest.raises(wp.StorageError, match="is not weightport's"):
            manager.save(step, state(step), overwrite=True)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint_1", "checkpoint_4", "checkpoint_50"]
    with pytest.raises(wp.NotFoundError, match=r"no step 3.*\[4\]"):
        manager.restore(3)


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0},
        {"keep": True},
        {"keep_every": 1.5},
        {"best_mode": "low"},
        {"keep_best": 2},
        {"best_metric": min},
        {"timeout": 0},
        {"timeout": "1"},
        {"defaults": [1]},
    ],
)
def test_senseless_options_are_refused(tmp_path, options):
    with pytest.raises(wp.ConfigError, match=next(iter(options))):
        wp.CheckpointManager(tmp_path, **options)


@pytest.mark.parametrize("options", [{"subtree": ["a"]}, {"allow_missing": True}, {"allow_unused": [1]}, {"scope": []}])
def test_wrongly_typed_options_of_restore_are_refused(manager, options):
    with pytest.raises(wp.ConfigError, match=next(iter(options))):
        manager.restore(**options)


def test_metrics_are_named_numbers(manager):
    for metrics in (0.5, {"loss": np.ones(2)}):
        with pytest.raises(wp.ConfigError, match="metric"):
            manager.save(1, state(1), metrics=metrics)


def test_a_folder_may_have_any_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    manager = wp.CheckpointManager("~/é [a-z]*? {x}", keep=1)
    for step in (1, 2):
        manager.save(step, state(step))
    assert os.listdir(tmp_path / "é [a-z]*? {x}") == ["checkpoint_2"]
    assert wp.diff(manager.restore().state, "~/é [a-z]*? {x}").ok


def test_saving_and_resuming_look_into_only_the_newest_of_many_steps(tmp_path, monkeypatch):
    manager = wp.CheckpointManager(tmp_path, keep=2, keep_every=10)
    for step in range(10, 100, 10):
        manager.save(step, state(step))
    looked_at, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: looked_at.append(str(path)) or stat(path, **options))
    manager.save(manager.restore().step + 1, state(1))
    assert set(re.findall(r"checkpoint_(\d+)", " ".join(looked_at))) == {"90", "91"}


@pytest.mark.parametrize("step", [-1, 1.5, "1", True, {}])
def test_a_step_is_a_whole_number(manager, step):
    with pytest.raises(wp.ConfigError, match="whole number"):
        manager.save(step, state(1))


@pytest.fixture
def gate(monkeypatch):
    """Holds up every write until it is set."""
    event, original = threading.Event(), system.write_at
    monkeypatch.setattr(system, "write_at", lambda *args: event.wait(30) and original(*args))
    return event


def test_a_background_save_keeps_the_state_of_its_moment(manager, gate):
    live, config = state(1) | {"seen": {1}}, {"sizes": [1]}
    manager.save(1, live, config=config, background=True)
    live["params"]["w"] += 1
    live["seen"].add(2)
    config["sizes"].append(2)
    assert manager.steps() == []
    gate.set()
    manager.save(2, live, background=True)
    first = manager.restore(1)
    assert (first.state["params"]["w"].max(), first.state["seen"], first.config) == (1, {1}, {"sizes": [1]})
    assert manager.restore().state["params"]["w"].min() == 2


@pytest.mark.parametrize(
    "call", [lambda m: m.wait(), lambda m: m.close(), lambda m: m.save(2, {}), lambda m: m.restore()]
)
def test_a_background_failure_is_raised_once_by_the_next_call(manager, call):
    manager.save(1, {"w": np.ones(1, np.complex128)}, background=True)
    with pytest.raises(wp.FormatError, match=r"(?s)'w'.*step 1 was being saved"):
        call(manager)
    manager.save(1, state(1))
    assert manager.steps() == [1]


def test_a_script_that_never_waits_still_saves_or_says_why_not(tmp_path):
    code = (
        "import sys, numpy as np, weightport as wp\n"
        "for dtype in ('float32', 'complex128'):\n"
        "    wp.CheckpointManager(dtype).save(1, [np.ones(1 << 21, dtype)] * 2, background=True)\n"
        "assert not {'jax', 'torch', 'mlx', 'xarray'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert wp.CheckpointManager(tmp_path / "float32").steps() == [1]
    assert "cannot hold '0'" in done.stderr


def test_a_blocking_save_makes_no_copy_of_the_state(manager):
    large = np.broadcast_to(np.float32(1), (50_000, 1000))
    tracemalloc.start()
    try:
        manager.save(1, {"large": large})
        assert tracemalloc.get_traced_memory()[1] < large.nbytes / 2
    finally:
        tracemalloc.stop()
    manager.delete(1)
