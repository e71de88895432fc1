import pickle

import h5py
import numpy as np
import onnx
import pytest
import torch

import weightport as wp


def save_onnx(arrays, path):
    tensors = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], tensors)), path)


def save_legacy(arrays, path):
    torch.save(list(map(torch.tensor, arrays.values())), path, _use_new_zipfile_serialization=False)


def pickled(protocol):
    return lambda arrays, path: path.write_bytes(pickle.dumps(arrays, protocol))


WRITERS = {"a.msgpack": wp.save, "a.mpk": wp.save, "a.onnx": save_onnx, "a.pt": save_legacy}
WRITERS |= {f"{protocol}.pkl": pickled(protocol) for protocol in (2, 3, 4, 5)}


@pytest.mark.parametrize("name", WRITERS)
def test_too_many_tensors_are_counted_ahead_and_none_twice(tmp_path, monkeypatch, name):
    WRITERS[name]({f"w{index}": np.full(2, index, np.float32) for index in range(3000)}, tmp_path / name)
    monkeypatch.setattr("weightport.formats.binary.cursor.SAMPLE_TENSORS", 10)
    monkeypatch.setattr("weightport.formats.pickles.machine.SAMPLE_TENSORS", 10)
    monkeypatch.setattr("weightport.formats.binary.cursor.MAX_TENSORS", 3000)
    assert len(wp.open(tmp_path / name)) == 3000
    monkeypatch.setattr("weightport.formats.binary.cursor.MAX_TENSORS", 20)
    with pytest.raises(wp.WeightportError, match=r"[23],\d+ tensors"):
        wp.open(tmp_path / name)


def test_too_many_hdf5_objects_are_counted_before_they_are_opened(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a", "w") as file:
        file.update({f"{group}/{number}": h5py.ExternalLink("b", "w") for group in "ab" for number in range(30)})
    monkeypatch.setattr("weightport.formats.hdf5.contents.MAX_TENSORS", 20)
    with pytest.raises(wp.WeightportError, match="62 HDF5 objects"):
        wp.open(tmp_path / "a")
