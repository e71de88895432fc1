"""Real files written by other people, against what each format's own library reads from them."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest

import weightport as wp

MANIFEST = Path(__file__).resolve().parents[3] / "shared" / "corpus" / "manifest.json"
ENTRIES = json.loads(MANIFEST.read_text())["files"] if MANIFEST.is_file() else [{"path": "absent"}]
each_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry["path"])


def contents(path):
    with wp.open(path) as checkpoint:
        arrays = checkpoint.arrays()
        return {
            name: (list(tensor.shape), str(tensor.dtype), hashlib.sha256(arrays[name].tobytes()).hexdigest())
            for name, tensor in checkpoint.items()
        }


def expected(entry):
    return {tensor["name"]: (tensor["shape"], tensor["dtype"], tensor["sha256"]) for tensor in entry["tensors"]}


def copy_of(corpus, entry, folder):
    source = corpus / entry["path"]
    if source.is_dir():
        return shutil.copytree(source, folder / source.name, copy_function=shutil.copyfile)
    for name in (source.name, *entry.get("siblings", ())):
        shutil.copyfile(source.with_name(name), folder / name)
    return folder / source.name


@each_entry
def test_names_shapes_dtypes_and_values(corpus, entry):
    if entry["tensors"] is None:
        pytest.skip("the format's own library refuses this file, so the manifest expects nothing")
    assert contents(corpus / entry["path"]) == expected(entry)
    with wp.open(corpus / entry["path"]) as checkpoint:
        assert checkpoint.format == entry["format"]


@each_entry
def test_conversion_to_safetensors_keeps_every_value(corpus, entry, tmp_path):
    if not entry["tensors"]:
        pytest.skip("the manifest lists no tensors")
    wp.convert(corpus / entry["path"], tmp_path / "out.safetensors", dequantize=True)
    assert wp.diff(corpus / entry["path"], tmp_path / "out.safetensors", dequantize=True).ok


@each_entry
@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.95])
def test_a_truncated_copy_is_refused(corpus, entry, share, tmp_path):
    path = copy_of(corpus, entry, tmp_path)
    # In an Orbax folder, some files only repeat what others hold.
    for file in [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]:
        data = file.read_bytes()
        file.write_bytes(data[: int(len(data) * share)])
    with pytest.raises(wp.WeightportError) as refusal:
        contents(path)
    assert str(tmp_path) in str(refusal.value)


@pytest.mark.parametrize("entry", [entry for entry in ENTRIES if "siblings" in entry], ids=lambda entry: entry["path"])
@pytest.mark.parametrize("harm", ["truncated", "missing"])
def test_a_harmed_sibling_is_refused_by_name(corpus, entry, harm, tmp_path):
    path = copy_of(corpus, entry, tmp_path)
    sibling = path.with_name(entry["siblings"][-1])
    if harm == "missing":
        sibling.unlink()
    else:
        sibling.write_bytes(sibling.read_bytes()[:3])
    with pytest.raises(wp.WeightportError) as refusal:
        contents(path)
    assert sibling.name in str(refusal.value)


def test_no_framework_is_imported(corpus):
    script = """
import sys, weightport as wp
for path in sys.argv[1:]:
    wp.open(path).arrays()
print(*{"torch", "jax", "flax", "orbax", "mlx", "keras", "tensorflow", "haiku", "equinox"} & sys.modules.keys())
"""
    paths = [corpus / entry["path"] for entry in ENTRIES if entry["tensors"]]
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert (done.returncode, done.stdout.strip()) == (0, ""), done.stderr


@pytest.mark.parametrize(
    "entry", {entry.get("format"): entry for entry in ENTRIES}.values(), ids=lambda entry: entry["path"]
)
def test_each_format_reads_from_an_object_store(corpus, entry, tmp_path):
    name = copy_of(corpus, entry, tmp_path).name
    store = fsspec.filesystem("memory")
    store.put(f"{tmp_path}/", "/corpus-test", recursive=True)
    try:
        assert contents(f"memory://corpus-test/{name}") == contents(corpus / entry["path"])
    finally:
        store.rm("/corpus-test", recursive=True)
