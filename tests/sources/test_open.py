import json
import os
import subprocess
import sys

import numpy as np
import pytest

import weightport as wp
from weightport import formats

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1234\n"
THREE = {name: np.full(100, i, np.float32) for i, name in enumerate("abc")}


def marked(path, mark):
    """A safetensors file, whatever its suffix, whose one tensor is named `mark`."""
    wp.save({mark: np.ones(1)}, path.parent / "draft.safetensors")
    (path.parent / "draft.safetensors").rename(path)


@pytest.mark.parametrize("name", ["model.safetensors", "model.bin"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LFS, "Git LFS pointer.*git lfs pull"),
        (LFS.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b'{"error": "no access"}', "is JSON, but no shard index"),
        (bytes(5000), "zeros"),
        (b"\x40\0\0", "truncated"),
        (b"\x1c\0\0\0TFL3\x14\0", "TensorFlow Lite"),
        (b"just some words in a file", "no checkpoint format"),
    ],
)
def test_a_file_that_is_no_checkpoint_is_called_what_it_is(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wp.FormatError, match=f"{name}.*{cause}"):
        wp.open(tmp_path / name)


@pytest.mark.parametrize("name", ["model.data-00000-of-00001", "__0_0.distcp", "_METADATA", "model.onnx_data"])
def test_a_part_of_a_checkpoint_says_what_to_open(tmp_path, name):
    (tmp_path / name).write_bytes(THREE["b"].tobytes())
    with pytest.raises(wp.FormatError, match=r"only a part of a checkpoint\. Open"):
        wp.open(tmp_path / name)


def test_none_does_not_turn_verification_off():
    with pytest.raises(wp.WeightportError, match=r"verify.*True or False"):
        wp.open(THREE, verify=None)


def test_a_cut_download_gives_both_sizes(tmp_path):
    wp.save({"w": np.zeros(1000, np.float32)}, path := tmp_path / "w.safetensors")
    size = path.stat().st_size
    os.truncate(path, size // 2)
    with pytest.raises(wp.FormatError, match=f"w.safetensors is truncated.*{size:,}.*{size // 2:,}"):
        wp.open(path)


def test_a_mistyped_path_suggests_and_never_downloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    marked(tmp_path / "model.safetensors", "w")
    with pytest.raises(FileNotFoundError, match="write hf://google-bert/bert-base-uncased"):
        wp.open("google-bert/bert-base-uncased")
    with pytest.raises(wp.NotFoundError, match=r"Did you mean 'model\.safetensors'"):
        wp.open("modle.safetensors")


def test_paths_are_taken_literally_except_for_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    wp.save(THREE, "~/é [v1] *?/OUT.SafeTensors", max_shard_size=400)
    assert wp.diff(tmp_path / "é [v1] *?", THREE).ok
    assert wp.diff("~/é [v1] *?/OUT.SafeTensors", THREE).ok


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["model.safetensors", "model.ema.safetensors", "pytorch_model.bin"], "model.safetensors"),
        (["model.safetensors", "pytorch_model.bin.index.json"], "model.safetensors"),
        (["w.safetensors", "._w.safetensors", "pytorch_model.bin"], "w.safetensors"),
        (["sam3.PT", "training_args.bin", "checkpoint_3"], "sam3.PT"),
        (["checkpoint_9", "checkpoint_10", "checkpoint_tmp", "checkpoint_11.tmp"], "checkpoint_10"),
        (["checkpoint_9.pt", "checkpoint_10.pt"], "checkpoint_10.pt"),
        (["checkpoint_9.pt", "checkpoint_10.tmp.pt"], "checkpoint_9.pt"),
        (["model_best.pth.tar", "log.txt"], "model_best.pth.tar"),
        (["weights.npz", "notes.txt"], "weights.npz"),
    ],
)
def test_the_choice_in_a_folder(tmp_path, names, chosen):
    for name in names:
        marked(tmp_path / name, name)
    assert list(wp.open(tmp_path)) == [chosen]


@pytest.mark.parametrize("source", ["", ["a.safetensors", "b.safetensors"]])
def test_what_only_looks_like_a_source(source):
    with pytest.raises(wp.WeightportError, match="path"):
        wp.open(source)


def test_an_ambiguous_or_empty_folder_lists_what_it_has(tmp_path):
    with pytest.raises(wp.FormatError, match=r"no checkpoint\. It is empty"):
        wp.open(tmp_path)
    marked(tmp_path / "a.safetensors", "a")
    marked(tmp_path / "b.safetensors", "b")
    with pytest.raises(wp.FormatError, match=r"several checkpoints.*a\.safetensors, b\.safetensors"):
        wp.open(tmp_path)


@pytest.fixture
def index(tmp_path):
    wp.save(THREE, tmp_path, max_shard_size=400)
    return tmp_path / "model.safetensors.index.json"


def test_an_absent_shard_is_named_with_or_without_the_index(index):
    (index.parent / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(wp.NotFoundError, match=r"model-00002-of-00003\.safetensors"):
        wp.open(index.parent)
    index.unlink()
    with pytest.raises(wp.NotFoundError, match="only 2 of 3 shards"):
        wp.open(index.parent)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_as_windows_saves_it(index, encoding):
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    assert wp.diff(index.parent, THREE).ok


@pytest.mark.parametrize("spelling", ["Model-00002", r".\\model-00002"])
def test_a_shard_is_found_as_windows_would_find_it(index, spelling):
    index.write_text(index.read_text().replace("model-00002", spelling))
    assert wp.diff(index.parent, THREE).ok


def test_a_shard_may_hold_values_that_are_no_tensors(tmp_path):
    wp.save({"w": THREE["a"], "fc._extra_state": {"scale": 2}}, tmp_path / "part.bin")
    homes = dict.fromkeys(["w", "fc._extra_state"], "part.bin")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert wp.open(tmp_path).extras == {"fc._extra_state": {"scale": 2}}


def test_model_parallel_parts_lead_their_names_with_their_rank(tmp_path):
    for rank in range(3):
        wp.save({"fc.w": np.full(2, rank)}, tmp_path / f"consolidated.{rank:02}.pth")
    assert wp.diff(tmp_path, {f"{rank:02}.fc.w": np.full(2, rank) for rank in range(3)}).ok
    (tmp_path / "consolidated.01.pth").unlink()
    with pytest.raises(wp.FormatError, match="several checkpoints"):
        wp.open(tmp_path)


def test_opening_imports_no_other_formats_code(index):
    code = "import sys, weightport as wp; wp.open('.'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=index.parent, text=True).split()
    imported = {name.split(".")[2] for name in modules if name.startswith("weightport.formats.")}
    assert imported & {name.partition(".")[0] for name in formats.FILE_FORMATS} == {"safetensors"}


@pytest.mark.parametrize(
    ("shard", "cause"),
    [
        ("../outside.safetensors", "out of the folder"),
        ("/outside.safetensors", "out of the folder"),
        ("..\\outside.safetensors", "out of the folder"),
        ("model.safetensors.index.json", "named as a shard"),
        ("model-00002-of-00003.safetensors", "lacks 'a'"),
    ],
)
def test_an_index_that_points_astray(index, shard, cause):
    index.write_text(json.dumps({"weight_map": {"a": shard}}))
    with pytest.raises(wp.FormatError, match=cause):
        wp.open(index)


def test_a_shard_that_is_a_link_must_stay_in_the_folder_or_the_hubs_cache(tmp_path):
    wp.save(THREE, folder := tmp_path / "models--a--b" / "snapshots" / "0123", max_shard_size=400)
    shard = folder / "model-00001-of-00003.safetensors"
    (blobs := tmp_path / "models--a--b" / "blobs").mkdir()
    shard.rename(blobs / "abc")
    shard.symlink_to("../../blobs/abc")
    assert wp.diff(folder, THREE).ok
    shard.unlink()
    shard.symlink_to((blobs / "abc").rename(tmp_path / "private"))
    with pytest.raises(wp.FormatError, match="out of the folder"):
        wp.open(folder)
    assert list(wp.open(shard)) == ["a"]


def test_a_file_that_changes_or_closes_under_a_reader(tmp_path):
    wp.save(THREE, path := tmp_path / "w.safetensors")
    with wp.open(path, verify=False) as checkpoint:
        with path.open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"abcd")
        os.utime(path, ns=(0, 0))
        with pytest.raises(wp.StorageError, match="changed after it was opened"):
            checkpoint["c"].numpy()
        os.truncate(path, 100)
        with pytest.raises(wp.FormatError, match="truncated while it was being read"):
            checkpoint["c"].numpy()
    with pytest.raises(wp.StorageError, match="closed"):
        checkpoint["a"].numpy()


def test_converting_imports_no_framework_and_not_ml_dtypes(tmp_path):
    wp.save(THREE, tmp_path / "a.safetensors", dtype="bfloat16")
    code = (
        "import sys, weightport as wp; wp.convert('a.safetensors', 'b.safetensors', dtype='float16');"
        "print({'torch', 'jax', 'mlx', 'keras', 'ml_dtypes', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "set()\n"
