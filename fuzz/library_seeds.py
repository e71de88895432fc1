"""Seeds in the formats that we only read, written by their own libraries."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_MATRIX = np.arange(64, dtype=np.float32).reshape(2, 32)


def gguf_files(folder: Path) -> Iterator[bytes]:
    import gguf

    quantized = gguf.GGMLQuantizationType.Q8_0
    for order in gguf.GGUFEndian:
        writer = gguf.GGUFWriter(folder / "seed", "llama", endianess=order)
        writer.add_token_list(["a", "b"])
        writer.add_token_scores([0.5, 1.5])
        writer.add_tensor("w", _MATRIX.copy())
        writer.add_tensor("q", gguf.quantize(_MATRIX, quantized), raw_dtype=quantized)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        yield (folder / "seed").read_bytes()


def onnx_files(folder: Path) -> Iterator[bytes]:
    import onnx

    for outside in (False, True):
        tensors = [
            *(onnx.numpy_helper.from_array(_MATRIX[:, :2], name) for name in "vw"),
            onnx.helper.make_tensor("n", onnx.TensorProto.INT64, [2], [-1, 3]),
            onnx.helper.make_tensor("q", onnx.TensorProto.INT4, [3], [-1, 3, 0]),
        ]
        branch = onnx.helper.make_graph([], "branch", [], [], tensors[:1])
        nodes = [onnx.helper.make_node("If", ["flag"], ["y"], then_branch=branch)]
        model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "graph", [], [], tensors))
        onnx.save(model, str(folder / "seed"), save_as_external_data=outside, location="data", size_threshold=0)
        yield (folder / "seed").read_bytes()


def netcdf_files(folder: Path) -> Iterator[bytes]:
    import netCDF4

    for format in ("NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"):
        with netCDF4.Dataset(folder / "seed", "w", format=format) as file:
            file.title = "a"
            file.createDimension("time", None)
            file.createDimension("level", 32)
            for name in "ab":
                file.createVariable(name, "f4", ["time", "level"])[:] = _MATRIX
            file.createVariable("level", "i2", ["level"]).scale_factor = 0.5
        yield (folder / "seed").read_bytes()


def hdf5_files(folder: Path) -> Iterator[bytes]:
    import h5py

    with h5py.File(folder / "seed", "w") as file:
        file["vars/0"] = _MATRIX
        file["vars"].attrs["name"] = "dense"
        file.create_dataset("packed", data=_MATRIX, compression="gzip")
    yield (folder / "seed").read_bytes()


def orbax_files(folder: Path) -> Iterator[bytes]:
    """Each file of an uncompressed checkpoint, after a byte that says which it is."""
    import tensorstore

    store = {
        "driver": "ocdbt",
        "base": f"file://{folder}/orbax/",
        "config": {"compression": None, "max_inline_value_bytes": 1024},
    }
    shards = [{"name": "sharding_indexed", "configuration": {"chunk_shape": [1, 4]}}]
    layouts = {"zarr": {"compressor": {"id": "zstd"}, "chunks": [1, 4]}, "zarr3": {"codecs": shards}}
    with tensorstore.Transaction(atomic=False) as transaction:
        target = tensorstore.KvStore.open(store).result().with_transaction(transaction)
        for driver, metadata in layouts.items():
            spec = {"driver": driver, "kvstore": "memory://", "metadata": metadata}
            array = tensorstore.open(spec, create=True, dtype="float32", shape=(2, 4)).result()
            array[...] = _MATRIX[:, :4]
            for key in array.kvstore.list().result():
                target[f"{driver}/{key.decode()}"] = array.kvstore[key]
    leaves = {
        name: {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": {"value_type": "np.ndarray"}}
        for name in layouts
    }
    (folder / "orbax" / "_METADATA").write_text(json.dumps({"tree_metadata": leaves}))
    yield from (bytes([number]) + file.read_bytes() for number, file in enumerate(files_in(folder / "orbax")))


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())
