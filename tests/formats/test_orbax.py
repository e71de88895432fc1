import json
import os
import pickle
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from orbax.checkpoint._src.serialization import tensorstore_utils

import weightport as wp
from tests.formats.arrays import assert_same, distinct
from weightport.formats.orbax import ocdbt
from weightport.formats.orbax.stores import Store
from weightport.formats.orbax.streams import Rewindable
from weightport.storage.locations import LocalLocation

each_layout = pytest.mark.parametrize(
    "layout", [{"use_ocdbt": a, "use_zarr3": b} for a in (True, False) for b in (True, False)], ids=str
)

ON_EIGHT_DEVICES = """
import sys, jax, numpy as np, orbax.checkpoint as ocp
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh = Mesh(np.array(jax.devices()).reshape(2, 4), ("x", "y"))
specs = {"both": P("x", "y"), "columns": P(None, "y"), "copies": P()}
values = np.arange(16 * 24, dtype=np.float32).reshape(16, 24)
tree = {name: jax.device_put(values, NamedSharding(mesh, spec)) for name, spec in specs.items()}
ocp.PyTreeCheckpointer().save(sys.argv[1], tree)
"""


def save(path, tree, save_args=None, **layout):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**layout)) as checkpointer:
        checkpointer.save(path, args=ocp.args.PyTreeSave(tree, save_args=save_args))


@each_layout
def test_every_kind_of_leaf(tmp_path, layout):
    tree = {
        "layers": [{"kernel": jnp.asarray(distinct(40, 30))}, {"kernel": distinct(3, dtype=ml_dtypes.bfloat16)}],
        "mlp/~/linear": {"a.b": np.zeros((2, 3), np.int64), "flag": np.array([True, False])},
        "others": [np.array(3, np.int32), distinct(2, dtype=np.complex64), distinct(4, dtype=ml_dtypes.float8_e4m3fn)],
        "step": 7,
        "rate": 0.5,
        "name": "run",
        "nothing": None,
        "empty": {},
    }
    save(tmp_path / "a", tree, **layout)
    with wp.open(tmp_path / "a") as checkpoint:
        assert_same(checkpoint.tree(), tree)
        assert (checkpoint.format, checkpoint.extras["step"]) == ("orbax", 7)


@each_layout
@pytest.mark.parametrize("use_compression", [True, False])
def test_many_chunks_read_in_any_order(tmp_path, layout, use_compression):
    array = distinct(24, 10, 36)
    save(
        tmp_path / "a",
        {"w": array},
        {"w": ocp.SaveArgs(chunk_byte_size=2000)},
        use_compression=use_compression,
        **layout,
    )
    tensor = wp.open(tmp_path / "a")["w"]
    assert_same(pickle.loads(pickle.dumps(tensor)).numpy(), array)  # As a cluster would.
    assert_same(tensor[::-3, 2:, 5:30:2].T.numpy(), array[::-3, 2:, 5:30:2].T)


def test_one_chunk_of_many_blocks_converts_transposed(tmp_path):
    array = np.arange(3000 * 3100, dtype=np.int32).reshape(3000, 3100)
    save(tmp_path / "a", {"w": array})
    tensor = wp.open(tmp_path / "a")["w"]
    wp.save({"plain": tensor, "turned": tensor.T}, tmp_path / "out.safetensors")
    assert_same(wp.open(tmp_path / "out.safetensors").arrays(), {"plain": array, "turned": array.T})


def test_arrays_saved_on_many_devices(tmp_path):
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=8", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", ON_EIGHT_DEVICES, tmp_path / "a"], env=os.environ | flags, check=True)
    values = np.arange(16 * 24, dtype=np.float32).reshape(16, 24)
    assert_same(wp.open(tmp_path / "a").arrays(), dict.fromkeys(("both", "columns", "copies"), values))


@each_layout
def test_a_missing_chunk_is_an_error_not_zeros(tmp_path, layout):
    save(tmp_path / "a", {"w": distinct(64)}, {"w": ocp.SaveArgs(chunk_byte_size=64)}, **layout)
    key = "w/c/1" if layout["use_zarr3"] else "w/1"
    if layout["use_ocdbt"]:
        del tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/a/"}).result()[key]
    else:
        (tmp_path / "a" / key).unlink()
    with pytest.raises(wp.WeightportError, match=f"lacks the chunk '{key}'"):
        wp.open(tmp_path / "a")


def save_as_old_orbax(path, array, monkeypatch, **layout):
    """Before it recorded `store_array_data_equal_to_fill_value`, tensorstore left out zarr 3 chunks of only zeros."""
    monkeypatch.setattr(tensorstore_utils, "STORE_ARRAY_DATA_EQUAL_TO_FILL_VALUE", False)
    save(path, {"w": array}, {"w": ocp.SaveArgs(chunk_byte_size=64)}, use_zarr3=True, **layout)
    assert not json.loads((path / "_METADATA").read_text())["store_array_data_equal_to_fill_value"]


@pytest.mark.parametrize(("use_ocdbt", "zeros"), [(True, 16), (False, 16), (False, 64)])
def test_an_old_save_needs_consent_for_zeros_that_may_be_a_lost_chunk(tmp_path, monkeypatch, use_ocdbt, zeros):
    array = np.concatenate([np.zeros(zeros, np.float32), distinct(64 - zeros)])
    save_as_old_orbax(tmp_path / "a", array, monkeypatch, use_ocdbt=use_ocdbt)
    with pytest.raises(wp.WeightportError, match=r"lacks the chunk 'w/c/0'.*verify=False"):
        wp.open(tmp_path / "a")
    assert_same(wp.open(tmp_path / "a", verify=False).arrays(), {"w": array})


def test_an_old_saves_index_vouches_for_an_array_of_zeros(tmp_path, monkeypatch):
    save_as_old_orbax(tmp_path / "a", np.zeros(64, np.float32), monkeypatch)
    assert_same(wp.open(tmp_path / "a").arrays(), {"w": np.zeros(64, np.float32)})


@each_layout
def test_a_truncated_data_file_is_an_error(tmp_path, layout):
    save(tmp_path / "a", {"w": distinct(100, 100)}, **layout)
    largest = max((file for file in (tmp_path / "a").rglob("*") if file.is_file()), key=os.path.getsize)
    os.truncate(largest, 20_000)
    with pytest.raises(wp.WeightportError, match="truncated"):
        wp.open(tmp_path / "a").arrays()


@pytest.mark.parametrize("prefix", [None, "checkpoint"])
def test_a_manager_gives_its_latest_finished_step(tmp_path, prefix):
    with ocp.CheckpointManager(tmp_path, options=ocp.CheckpointManagerOptions(step_prefix=prefix)) as manager:
        for step in (9, 10, 11, 12):
            manager.save(step, args=ocp.args.StandardSave({"w": np.full(2, step)}))
    eleven, twelve = (tmp_path / "_".join(filter(None, [prefix, str(step)])) for step in (11, 12))
    renamed = twelve.rename(f"{twelve}.orbax-checkpoint-tmp")
    (eleven / "commit_success.txt").unlink(missing_ok=True)
    (eleven / "_CHECKPOINT_METADATA").write_text('{"commit_timestamp_nsecs": null}')
    assert_same(wp.open(tmp_path).arrays(), {"w": np.full(2, 10)})
    for unfinished in (eleven, renamed):
        with pytest.raises(wp.WeightportError, match="did not finish"):
            wp.open(unfinished)


def test_a_step_may_be_a_link_to_another_disk(tmp_path):
    save(tmp_path / "elsewhere", {"w": distinct(3)})
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "5").symlink_to(tmp_path / "elsewhere")
    assert_same(wp.open(tmp_path / "run").arrays(), {"w": distinct(3)})


def test_named_items_lead_their_names(tmp_path):
    items = {"model_1": ocp.args.StandardSave({"w": distinct(2)}), "config": ocp.args.JsonSave({"lr": 0.1})}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(0, args=ocp.args.Composite(**items, rng=ocp.args.JaxRandomKeySave(jax.random.key(0))))
    checkpoint = wp.open(tmp_path)
    assert [name.split(".")[0] for name in checkpoint] == ["model_1", "rng"]
    assert checkpoint.extras["config.lr"] == 0.1
    shutil.rmtree(tmp_path / "0" / "model_1")
    with pytest.raises(wp.WeightportError, match="lacks its item 'model_1'"):
        wp.open(tmp_path)


def test_the_oldest_layout_has_only_a_msgpack_tree(tmp_path):
    save(tmp_path / "a", {"w": distinct(3)}, use_ocdbt=False)
    wp.save({"w": "PLACEHOLDER://w", "b": distinct(2), "step": 4}, tmp_path / "a" / "checkpoint", format="flax-msgpack")
    for name in ("_METADATA", "_CHECKPOINT_METADATA"):
        (tmp_path / "a" / name).unlink()
    assert_same(wp.open(tmp_path / "a").tree(), {"w": distinct(3), "b": distinct(2), "step": 4})


@each_layout
def test_a_bare_array(tmp_path, layout):
    save(tmp_path / "a", distinct(3), **layout)
    assert_same(wp.open(tmp_path / "a").tree(), distinct(3))


def test_t5x_keeps_specs_of_gzipped_arrays_in_its_tree(tmp_path):
    kernel, metadata = distinct(6, 4), {"compressor": {"id": "gzip"}, "shape": [6, 4], "chunks": [3, 4]}

    def spec(path):
        return {"driver": "zarr", "dtype": "float32", "kvstore": {"driver": "file", "path": path}, "metadata": metadata}

    step = tmp_path / "checkpoint_7"
    tensorstore.open(spec(f"{step}/target.kernel"), create=True).result().write(kernel).result()
    target = {"kernel": tensorstore.Spec(spec("target.kernel")).to_json(), "bias": distinct(4)}
    (step / "checkpoint").write_bytes(serialization.to_bytes({"version": 3, "target": target}))
    assert_same(wp.open(tmp_path).tree(), {"version": 3, "target": {"kernel": kernel, "bias": distinct(4)}})
    with pytest.raises(wp.WeightportError, match="Open its folder"):
        wp.open(step / "checkpoint")
    os.truncate(step / "target.kernel" / "1.0", 30)
    with pytest.raises(wp.WeightportError, match="truncated"):
        wp.open(step).arrays()


def test_an_array_name_cannot_leave_the_folder(tmp_path):
    save(tmp_path / "a", {"w": distinct(3)}, use_ocdbt=False)
    (tmp_path / "a" / "w").rename(tmp_path / "w")
    metadata = json.loads((tmp_path / "a" / "_METADATA").read_text())
    metadata["tree_metadata"]["('w',)"]["key_metadata"][0]["key"] = "../w"
    (tmp_path / "a" / "_METADATA").write_text(json.dumps(metadata))
    with pytest.raises(wp.WeightportError, match="leads out of the folder"):
        wp.open(tmp_path / "a")


@pytest.mark.parametrize("compression", [None, {"id": "zstd"}])
def test_a_deep_index_with_many_versions_equals_tensorstores(tmp_path, compression):
    config = {"max_decoded_node_bytes": 200, "max_inline_value_bytes": 8, "compression": compression}
    config["version_tree_arity_log2"] = 1
    theirs = tensorstore.KvStore.open({"driver": "ocdbt", "base": f"file://{tmp_path}/", "config": config}).result()
    for version in range(5):
        with tensorstore.Transaction() as transaction:
            for number in range(version, 300, 2):
                theirs.with_transaction(transaction)[f"layers.{number}/0.0"] = bytes([version]) * (number % 20)
    ours = Store(LocalLocation(tmp_path))
    ours.index = ocdbt.read_index(ours)
    found = {key.encode(): (file := ours.opener(key)()).read(0, file.size) for key in ours.index}
    assert found == {key: theirs[key] for key in theirs.list().result()}


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(1, 100))))
def test_a_stream_serves_any_order_of_reads(reads):
    data = bytes(range(100))

    def start():
        rest = iter(data)
        return lambda buffer: buffer.__setitem__(slice(None), bytes(next(rest) for _ in buffer))

    stream = Rewindable(start, len(data), "a stream")
    for offset, size in reads:
        buffer = bytearray(min(size, len(data) - offset))
        stream.read_into(offset, memoryview(buffer))
        assert buffer == data[offset : offset + size]
