import contextlib
import errno
import itertools
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import weightport as wp
from weightport.core.collection import collector_paused
from weightport.storage import system
from weightport.storage.output import Output
from weightport.storage.publish import Draft, locked
from weightport.transfer import outputs


def weights(value):
    return {name: np.full(100, value + i, np.float32) for i, name in enumerate("abc")}


def test_w3_saving_over_the_file_that_is_being_read(tmp_path):
    wp.save({"w": np.array([1, 2, 3])}, path := tmp_path / "w.safetensors")
    first = wp.open(path)
    wp.save({"new": np.ones(5), **first}, path)
    assert wp.open(path)["w"].numpy().tolist() == first["w"].numpy().tolist() == [1, 2, 3]


def test_w4_a_new_output_removes_the_old_shards_and_spares_a_variant(tmp_path):
    wp.save(weights(50), tmp_path / "model.ema.safetensors", max_shard_size=400)
    variant = set(os.listdir(tmp_path))
    wp.save(weights(0), tmp_path, max_shard_size=400)
    wp.save(weights(10), tmp_path)
    assert set(os.listdir(tmp_path)) == variant | {"model.safetensors"}
    assert wp.diff(tmp_path, weights(10)).ok
    assert wp.diff(tmp_path / "model.ema.safetensors", weights(50)).ok


@pytest.mark.parametrize("shards", [None, 400])
def test_convert_replaces_only_when_told(tmp_path, shards):
    wp.convert(weights(0), tmp_path / "out", max_shard_size=shards)
    with pytest.raises(wp.StorageError, match=r"exists.*--force"):
        wp.convert(weights(10), tmp_path / "out")
    assert wp.diff(tmp_path / "out", weights(0)).ok
    wp.convert(weights(10), tmp_path / "out", overwrite=True)
    assert wp.diff(tmp_path / "out", weights(10)).ok


def test_a_private_file_stays_private(tmp_path):
    wp.save(weights(0), path := tmp_path / "w.safetensors")
    path.chmod(0o600)
    wp.save(weights(1), path)
    assert path.stat().st_mode & 0o777 == 0o600


LAYOUTS = list(itertools.product([None, 400], repeat=2))
# Dies at the Nth call that changes the disk, with no chance to clean up.
CRASHING = """
import os, sys, numpy as np, weightport as wp
save, folder, shards = wp.save, sys.argv[1], int(sys.argv[2]) or None
def dying(call):
    def wrapper(*args, **kwargs):
        global left
        left -= 1
        if left < 0:
            os._exit(9)
        return call(*args, **kwargs)
    return wrapper
for line in sys.stdin:
    if not os.fork():
        left = int(line)
        for name in ("pwrite", "fsync", "replace", "unlink", "rmdir"):
            setattr(os, name, dying(getattr(os, name)))
        save({name: np.full(100, 10 + i, np.float32) for i, name in enumerate("abc")}, folder, max_shard_size=shards)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.parametrize(("old", "new"), LAYOUTS)
def test_a_kill_at_any_step_leaves_a_whole_output_and_the_next_run_no_litter(tmp_path, old, new):
    words = [sys.executable, "-c", CRASHING, tmp_path, str(new or 0)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as saver:
        for calls in itertools.count():
            wp.save(weights(0), tmp_path, max_shard_size=old)
            assert len(os.listdir(tmp_path)) == (4 if old else 1)
            print(calls, file=saver.stdin)
            status = int(saver.stdout.readline())
            assert wp.diff(tmp_path, weights(10)).ok or (status == 9 and wp.diff(tmp_path, weights(0)).ok)
            if status == 0:
                break
    assert calls > 4


@pytest.mark.parametrize(("old", "new"), LAYOUTS)
@pytest.mark.parametrize("call", ["write_at", "fsync", "replace"])
def test_a_failure_at_any_step_is_explained_and_cleared(tmp_path, monkeypatch, call, old, new):
    home = system if call == "write_at" else os
    real = getattr(home, call)
    for failing in itertools.count():
        wp.save(weights(0), tmp_path, max_shard_size=old)
        calls = itertools.count()

        def flaky(*args, calls=calls, failing=failing):
            if next(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(home, call, flaky)
            try:
                wp.save(weights(10), tmp_path, max_shard_size=new)
                break
            except wp.StorageError as error:
                message = str(error)
        assert ".safetensors: No space left" in message or ".json: No space left" in message
        kept = wp.diff(tmp_path, weights(0)).ok
        assert kept or wp.diff(tmp_path, weights(10)).ok
        assert len(os.listdir(tmp_path)) == (4 if (old if kept else new) else 1)
    assert failing > 0


def test_data_is_synced_before_the_rename_and_the_folder_after(tmp_path, monkeypatch):
    events = []
    for module, name in ((system, "sync_file"), (system, "sync_folder"), (os, "replace")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real, name=name: (events.append(name), real(*args))[1])
    wp.save(weights(0), tmp_path / "w.safetensors")
    assert events == ["sync_file", "replace", "replace", "sync_folder"]


def test_writers_of_one_output_take_turns(tmp_path):
    reports = []

    def save(value):
        reports.append(wp.save(weights(value), tmp_path, max_shard_size=400))

    writers = [threading.Thread(target=save, args=(value,)) for value in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert (len(reports), len(os.listdir(tmp_path))) == (8, 4)
    assert sum(wp.diff(tmp_path, weights(value)).ok for value in range(8)) == 1


def test_a_torch_file_takes_the_place_of_the_shards_of_its_name(tmp_path):
    wp.save({"w": np.zeros(2)}, tmp_path / "pytorch_model-00001-of-00001.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"w": "pytorch_model-00001-of-00001.bin"}}')
    with pytest.raises(wp.StorageError, match="exists"):
        wp.convert({"w": np.ones(2)}, tmp_path / "pytorch_model.bin")
    wp.save({"w": np.ones(2)}, tmp_path / "pytorch_model.bin")
    assert wp.open(tmp_path)["w"].numpy().tolist() == [1, 1]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe.npz")
    with pytest.raises(wp.StorageError, match="a device or a pipe"):
        wp.save(weights(0), tmp_path / "pipe.npz")
    assert (tmp_path / "pipe.npz").is_fifo()


def test_a_link_is_replaced_and_what_it_led_to_is_kept(tmp_path):
    wp.save(weights(0), tmp_path / "blob.npz")
    (tmp_path / "link.npz").symlink_to("blob.npz")
    wp.save(weights(1), tmp_path / "link.npz")
    assert wp.diff(tmp_path / "blob.npz", weights(0)).ok
    assert wp.diff(tmp_path / "link.npz", weights(1)).ok


def test_a_name_as_long_as_the_system_allows(tmp_path):
    target = tmp_path / f"{'é' * 125}.npz"
    wp.save(weights(0), target)
    assert list(tmp_path.iterdir()) == [target]


def test_a_file_in_the_place_of_a_folder(tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(wp.StorageError, match="out is a file, not a folder"):
        wp.save(weights(0), tmp_path / "out" / "deeper" / "a.npz")


READ_ONLY = """
import os, numpy as np, weightport as wp
wp.save({"w": np.ones(3)}, "a.safetensors")
assert wp.verify("a.safetensors").ok  # Imports all that is needed, while the interpreter's files can still be read.
os.chmod(".", 0o555)
if os.geteuid() == 0:  # Permissions do not bind root.
    os.setuid(65534)
try:
    wp.save({"w": np.zeros(3)}, "a.safetensors")
except wp.StorageError as error:
    print(error, wp.open("a.safetensors")["w"].numpy(), os.listdir())
"""


def test_a_read_only_folder_can_be_read_and_says_why_it_cannot_be_written(tmp_path):
    said = subprocess.run([sys.executable, "-c", READ_ONLY], cwd=tmp_path, capture_output=True, text=True)
    assert said.stdout == "Cannot write a.safetensors: Permission denied. [1. 1. 1.] ['a.safetensors']\n", said.stderr


def test_without_the_calls_that_only_linux_has(tmp_path, portable):
    arrays = {**weights(0), "big": np.arange(6_000_000, dtype=np.int32).reshape(2000, 3000)}
    wp.save(arrays, tmp_path / "a.safetensors")
    source = wp.open(tmp_path / "a.safetensors")
    wp.save({**source, "big": source["big"].T}, tmp_path / "b.safetensors")
    assert wp.diff(tmp_path / "b.safetensors", {**arrays, "big": arrays["big"].T}).ok


@pytest.mark.parametrize(
    ("tree", "name", "options", "cause"),
    [
        (weights(0), "llama-3.2", {}, r"suffix '\.2'.*end the path with /"),
        ({"w\udc80": np.ones(1)}, "a", {}, "not valid Unicode"),
        ({"w": np.ma.masked_equal([1, 2], 1)}, "a", {}, "masked"),
        (weights(0), "a", {"format": "zarr"}, "not a format"),
        (weights(0), "a", {"dtype": "int8"}, "cannot be int8"),
        (weights(0), "a", {"dtype": "float17"}, "not a tensor dtype"),
        (weights(0), "a", {"metadata": {"step": 1}}, "text to text"),
        (weights(0), "a", {"metadata": ["step"]}, "text to text"),
        (weights(0), "a", {"metadata": {"weightport.tree": "{}"}}, "stores the tree"),
        (weights(0), "a", {"format": 3}, "`format` must be a name"),
        (weights(0), "a", {"subtree": 0}, "must be a dotted name"),
        (weights(0), "a", {"progress": True}, "must be a function"),
        (weights(0), "a", {"max_shard_size": 0.5}, "not a size"),
        (weights(0), "a", {"config": {"heads": 2}}, "need a recipe"),
        (weights(0), "a", {"overwrite": "no"}, "True or False"),
        (weights(0), "a", {"accept_guesses": "no"}, "True or False"),
        (weights(0), "a", {"progress": lambda total: total}, "must be a function"),
        ({"w": np.ones((1,) * 33)}, "a", {}, "'w' has 33 axes"),
        ({"w": np.ones(1), "seed": 1 << 20000}, "a", {}, "too long"),
        (wp.Checkpoint({"w": np.ones(1)}), "a", {}, "'w' must be a Tensor"),
        (wp.Checkpoint({}, metadata={"step": 1}), "a", {}, "text to text"),
        (weights(0), "a\0b", {}, "null character"),
        ({"w": np.ones(1), "run": {"hook": object()}}, "a", {}, r"'run\.hook' is a object"),
    ],
)
def test_bad_requests_write_nothing(tmp_path, tree, name, options, cause):
    with pytest.raises(wp.WeightportError, match=cause):
        wp.save(tree, tmp_path / name, **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("shards", [None, "20kB"])
def test_transformers_and_mlx_load_our_output(tmp_path, shards):
    import mlx.core as mx
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_positions=8, n_embd=16, n_layer=2, n_head=2)).eval()
    model.config.save_pretrained(tmp_path)
    for _ in range(2):  # The second save has to choose other shard names.
        wp.save(model, tmp_path, max_shard_size=shards)
    ids = torch.arange(8)[None]
    assert torch.equal(GPT2LMHeadModel.from_pretrained(tmp_path)(ids).logits, model(ids).logits)
    arrays = {name: a for path in tmp_path.glob("model*.safetensors") for name, a in mx.load(str(path)).items()}
    assert wp.diff(arrays, model).ok


@pytest.mark.parametrize(("old", "new"), LAYOUTS)
def test_a_private_output_stays_private_in_any_number_of_shards(tmp_path, old, new):
    wp.save(weights(0), tmp_path, max_shard_size=old)
    for path in tmp_path.glob("*.safetensors"):
        path.chmod(0o600)
    wp.save(weights(1), tmp_path, max_shard_size=new)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("*.safetensors")} == {0o600}


def test_replacing_a_file_where_modes_cannot_be_changed(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    wp.save(weights(0), tmp_path)
    monkeypatch.setattr(os, "chmod", refuse)
    wp.save(weights(1), tmp_path)
    assert wp.diff(tmp_path, weights(1)).ok


def test_shard_names_differ_from_the_old_ones_in_more_than_letter_case(tmp_path):
    """macOS and Windows would take them for the same files."""
    wp.save(weights(0), tmp_path / "Model.safetensors", max_shard_size=400)
    wp.save(weights(1), tmp_path / "model.safetensors", max_shard_size=400)
    assert len({path.name.lower() for path in tmp_path.glob("*.safetensors")}) == 6


def test_what_another_program_wrote_after_a_kill_is_not_taken_for_litter(tmp_path, monkeypatch):
    wp.save(weights(0), out := tmp_path / "out", max_shard_size=400)
    wp.save(weights(20), theirs := tmp_path / "theirs", max_shard_size=400)
    with monkeypatch.context() as patch:  # As if killed once the new output is visible.
        patch.setattr(Draft, "settle", lambda _: None)
        patch.setattr(Draft, "clear", lambda *_, **__: None)
        wp.save(weights(10), out, max_shard_size=400)
    for path in theirs.iterdir():
        os.utime(path.replace(out / path.name), (0, 0))  # The clock of files may not have ticked since ours.
    with pytest.raises(wp.StorageError, match="exists"):
        wp.convert(weights(30), out)
    assert wp.diff(out, weights(20)).ok


def test_an_old_index_is_durably_gone_before_its_shards_go(tmp_path, monkeypatch):
    """It would win over the new single file, if a power cut brought it back."""
    wp.save(weights(0), tmp_path, max_shard_size=400)
    seen = []
    monkeypatch.setattr(system, "sync_folder", lambda _: seen.append(len(list(tmp_path.glob("model*")))))
    wp.save(weights(10), tmp_path)
    assert 4 in seen[seen.index(5) :]


def test_a_child_forked_during_a_save_does_not_keep_the_lock(tmp_path):
    import fcntl

    with locked(tmp_path / "lock"):
        waiter = (tmp_path / "lock").open()
        (holder,) = {fd for fd in range(3, 1024) if _is_at(fd, tmp_path / "lock")} - {waiter.fileno()}
        inherited = os.dup(holder)  # What a fork does.
    with waiter, open(inherited):
        fcntl.flock(waiter, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _is_at(fd, path):
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(fd), path.stat())


def test_a_thread_that_outlives_its_output_writes_into_no_other_file(tmp_path):
    """A second Ctrl-C ends the wait for the workers, and the next file gets the same descriptor."""
    with Output(tmp_path / "part", 4) as output:
        pass
    with (tmp_path / "notes").open("wb"), pytest.raises(OSError, match="Bad file"):
        output.write(0, memoryview(b"late"))
    assert not (tmp_path / "notes").read_bytes()


def test_a_saved_array_is_let_go_without_the_cycle_collector(tmp_path):
    array = np.ones(3)
    reference = weakref.ref(array)
    with collector_paused():
        wp.save({"w": array, "step": 1}, tmp_path)
        del array
        assert reference() is None


def test_metadata_may_be_any_kind_of_text(tmp_path):
    wp.save(weights(0), tmp_path, metadata={np.str_("label"): np.str_("cat")})
    assert wp.open(tmp_path).metadata["label"] == "cat"


def test_more_tensors_than_could_be_read_again_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "MAX_TENSORS", 2)
    with pytest.raises(wp.FormatError, match="3 tensors"):
        wp.save(weights(0), tmp_path)


def test_a_folder_that_would_still_open_as_its_old_weights_is_refused(tmp_path):
    wp.save(weights(0), named := tmp_path / "diffusion_pytorch_model.safetensors", max_shard_size=400)
    with pytest.raises(wp.StorageError, match=r"would still open as diffusion_pytorch_model\.safetensors\.index"):
        wp.save(weights(10), tmp_path)
    wp.save(weights(10), named)
    assert wp.diff(tmp_path, weights(10)).ok
