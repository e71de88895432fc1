import json
import struct
import zipfile

import h5py
import keras
import numpy as np
import pytest

import weightport as wp
from tests.formats.arrays import assert_same, distinct
from weightport.core.errors import ChecksumError
from weightport.tensors.strided import Stored


@pytest.fixture(scope="module")
def model():
    layers = [keras.layers.Dense(40, name="fc"), keras.layers.Dense(30, dtype="bfloat16", name="out")]
    model = keras.Sequential([keras.Input((20,)), *layers])
    model.set_weights([distinct(*weight.shape, dtype=weight.dtype, seed=1) for weight in model.weights])
    return model


def numbered(model):
    names = [f"layers.{layer}.vars.{number}" for layer in ("dense", "dense_1") for number in (0, 1)]
    return dict(zip(names, model.get_weights(), strict=True))


@pytest.mark.parametrize("name", ["a.keras", "a.weights.h5", "a.weights.json"])
def test_keras_3_files(model, tmp_path, name):
    if name == "a.keras":
        model.save(tmp_path / name)
    else:
        model.save_weights(tmp_path / name, max_shard_size=3300 / 2**30 if name.endswith("json") else None)
    for source in (tmp_path / name, tmp_path):
        with wp.open(source) as checkpoint:
            assert_same(checkpoint.arrays(), numbered(model))
            assert (checkpoint.format, checkpoint.metadata["weightport.convention"]) == ("keras", "keras")
            assert checkpoint.metadata["layers.dense.vars:name"] == "fc"
            assert all(isinstance(tensor, Stored) for tensor in checkpoint.values())


def test_a_legacy_model(model, tmp_path):
    model.save(tmp_path / "a.h5")
    with wp.open(tmp_path / "a.h5") as checkpoint:
        names = {f"model_weights.{w.path.split('/')[-2]}.{w.path.replace('/', '.')}": w.numpy() for w in model.weights}
        assert_same(checkpoint.arrays(), names)
        assert json.loads(checkpoint.metadata["model_config"])["class_name"] == "Sequential"


def test_a_missing_shard_is_named(model, tmp_path):
    model.save_weights(tmp_path / "a.weights.json", max_shard_size=3300 / 2**30)
    (tmp_path / "a_00001.weights.h5").unlink()
    with pytest.raises(wp.WeightportError, match=r"a_00001\.weights\.h5"):
        wp.open(tmp_path / "a.weights.json")


def test_an_archive_is_checked_and_may_be_deflated(model, tmp_path):
    model.save(tmp_path / "a.keras")
    with (
        zipfile.ZipFile(tmp_path / "a.keras") as old,
        zipfile.ZipFile(tmp_path / "b", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(wp.open(tmp_path / "b").arrays(), numbered(model))
    data = bytearray((tmp_path / "a.keras").read_bytes())
    data[data.index(model.get_weights()[0].tobytes())] ^= 1
    (tmp_path / "a.keras").write_bytes(data)
    with pytest.raises(ChecksumError):
        wp.open(tmp_path / "a.keras").arrays()


def test_every_way_of_storing_a_dataset(tmp_path):
    array = distinct(30, 20)
    with h5py.File(tmp_path / "a", "w", userblock_size=512) as file:
        file.create_dataset("group/gzip", data=array, chunks=(7, 9), compression="gzip", fletcher32=True)
        file.create_dataset("unwritten", (3,), np.int16, fillvalue=5)
        file["big_endian"], file["flags"], file["complex"] = array.astype(">f8"), array > 0, array * 1j
        file["scalar"], file["empty"], file["text"], file["texts"] = 3, np.zeros((0, 2)), "é", ["a", "b"]
        file["group/loop"] = file["group"]
        expected = {name: file[name][()] for name in file if name not in ("group", "text", "texts")}
    with wp.open(tmp_path / "a") as checkpoint:
        assert_same(checkpoint.arrays(), {**expected, "group.gzip": array})
        assert_same(checkpoint["group.gzip"][::-4, 3:].T.numpy(), array[::-4, 3:].T)
        assert (checkpoint.format, list(checkpoint.extras)) == ("hdf5", ["group.loop", "text", "texts"])
        assert (checkpoint.extras["text"], checkpoint.extras["texts"]) == ("é", ["a", "b"])


def add_link(file, other):
    file["w"] = h5py.ExternalLink(other, "/w")


def add_storage(file, other):
    file.create_dataset("w", (2,), np.uint8, external=[(other, 0, 2)])


def add_virtual(file, other):
    layout = h5py.VirtualLayout((2,), np.float32)
    layout[:] = h5py.VirtualSource(other, "w", (2,))
    file.create_virtual_dataset("w", layout)


@pytest.mark.parametrize("add", [add_link, add_storage, add_virtual])
def test_no_other_file_is_followed(tmp_path, add):
    with h5py.File(tmp_path / "other", "w") as other:
        other["w"] = distinct(2)
    with h5py.File(tmp_path / "a", "w") as file:
        add(file, str(tmp_path / "other"))
    with pytest.raises(wp.WeightportError, match=r"'w' is .* another file, which is never followed"):
        wp.open(tmp_path / "a")


def test_deep_nesting_is_refused(tmp_path):
    with h5py.File(tmp_path / "a", "w") as file:
        file["g/" * 2000 + "w"] = 1
    with pytest.raises(wp.WeightportError, match="levels of nesting"):
        wp.open(tmp_path / "a")


def test_a_heap_on_which_the_library_would_hang_is_refused(tmp_path):
    with h5py.File(tmp_path / "a", "w") as file:
        file.attrs["name"] = "12345678"
    data = bytearray((tmp_path / "a").read_bytes())
    free_space = data.index(b"12345678") + 8
    data[free_space : free_space + 16] = bytes(16)
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(wp.WeightportError, match="heap of strings"):
        wp.open(tmp_path / "a")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("is_attribute", [True, False])
def test_a_string_length_for_which_the_library_would_allocate_gigabytes_is_refused(tmp_path, libver, is_attribute):
    with h5py.File(tmp_path / "a", "w", libver=libver, userblock_size=512) as file:
        (file.attrs if is_attribute else file)["name"] = "12345678"
    data = bytearray((tmp_path / "a").read_bytes())
    reference = data.index(struct.pack("<IQ", 8, data.index(b"GCOL") - 512))
    data[reference + 3 : reference + 6] = b"\x10\xff\xff"  # The length, and the heap's address after it.
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(wp.WeightportError, match="string is longer than the file"):
        wp.open(tmp_path / "a")


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_sound_strings_of_any_shape_pass_that_check(tmp_path, libver):
    texts = {f"k{size}" * size: [["é" * size] * 2] * size for size in range(1, 20)}
    with h5py.File(tmp_path / "a", "w", libver=libver) as file:
        file.attrs.update({**texts, "none": h5py.Empty(h5py.string_dtype()), "after": np.full(9, -1)})
    metadata = wp.open(tmp_path / "a").metadata
    assert {key: json.loads(metadata[key]) for key in texts} == texts
