import base64
import gzip
import struct

import cbor2
import ml_dtypes
import msgpack
import numpy as np
import pytest

import weightport as wp
from tests.formats.arrays import assert_same, awkward, distinct

SETTINGS = "burn_core::record::settings::FullPrecisionSettings"
METADATA = {
    "float": "f32",
    "int": "i32",
    "format": f"burn_core::record::file::NamedMpkFileRecorder<{SETTINGS}>",
    "version": "0.20.1",
    "settings": "FullPrecisionSettings",
}
STARDIST_CHANNELS = [(1, 32), *[(32, 32)] * 3, (32, 64), (64, 64), (64, 128), (128, 128), (128, 256), *[(256, 128)] * 2]
STARDIST_CHANNELS += [*[(128, 64)] * 2, *[(64, 32)] * 2, (32, 32), (32, 128), (128, 32), (128, 1)]


def parameter(array, id="0400000000000", dtype="F32"):
    return {"id": id, "param": {"bytes": array.tobytes(), "shape": array.shape, "dtype": dtype}}


def record(item):
    return msgpack.packb({"metadata": METADATA, "item": item, "_b": []})


def pack(entries, data, *, aligned=True, version=1, **more):
    index = cbor2.dumps({"tensors": entries, **more})
    head = struct.pack("<4sHI", b"NRUB", version, len(index)) + index
    return head + bytes(-len(head) % 256 * aligned) + data


def spot_finder():
    """Weights under which burn's StarDist passes its input through, and so labels each bright spot."""
    model = {}
    for number, (inputs, outputs) in enumerate(STARDIST_CHANNELS, 1):
        size = 1 if number > 17 else 3
        weight, bias = np.zeros((outputs, inputs, size, size), np.float32), np.zeros(outputs, np.float32)
        model[f"conv2d{number}"] = {"weight": weight, "bias": bias}
    for number in (1, 2, 3, 4, 16, 17):
        model[f"conv2d{number}"]["weight"][0, 0, 1, 1] = 1
    model["conv2d15"]["weight"][0, 32, 1, 1] = 1
    model["conv2d18"]["bias"][:] = 4
    model["conv2d19"]["weight"][0, 0] = 10
    model["conv2d19"]["bias"][:] = -5
    return model


@pytest.mark.parametrize(("flipped", "labels"), [(False, 3), (True, 0)])
def test_real_burn_computes_with_our_pack(tmp_path, flipped, labels):
    cellcast = pytest.importorskip("cellcast", reason="cellcast, which embeds burn, is not installed")
    model = spot_finder()
    if flipped:
        model["conv2d15"]["weight"] = model["conv2d15"]["weight"][:, ::-1]
    wp.save({**model, "unused": awkward(), "steps": [1, 2]}, tmp_path / "a.bpk", metadata={"run": "b"})
    image = np.random.default_rng(0).random((64, 64), np.float32) / 100
    for row, column in [(10, 10), (30, 50), (52, 20)]:
        image[row : row + 2, column : column + 2] = 1
    found = cellcast.models.StarDist2D.init_fluo(str(tmp_path / "a.bpk"), False).predict_fluo(image)
    assert len(np.unique(found)) - 1 == labels


@pytest.mark.parametrize("suffix", ["bpk", "mpk"])
def test_trees_and_metadata_round_trip(tmp_path, suffix):
    tree = {"arrays": awkward(), "blocks": ({"a.b": distinct(2, 1, 3)}, None), "step": 3}
    tree["sweep"] = {"id": "lr", "param": 0.5}  # Named like one of burn's parameters.
    wp.save(tree, tmp_path / f"a.{suffix}", metadata={"run": "b"})
    with wp.open(tmp_path / f"a.{suffix}") as checkpoint:
        assert_same(checkpoint.tree(), tree)
        assert (checkpoint.format, checkpoint.metadata["run"]) == ("burn", "b")
        # Nothing has put these arrays in burn's layouts.
        assert checkpoint.metadata.get("weightport.convention") != "burn"


@pytest.mark.parametrize("suffix", ["bpk", "mpk"])
@pytest.mark.parametrize("dtype", [np.complex64, ml_dtypes.float8_e4m3fn])
def test_a_dtype_that_burn_lacks_is_refused(tmp_path, suffix, dtype):
    with pytest.raises(wp.WeightportError, match="burn cannot hold 'w'"):
        wp.save({"w": distinct(2, dtype=dtype)}, tmp_path / f"a.{suffix}")
    assert not list(tmp_path.iterdir())


def test_a_pack_from_0_19_has_no_padding(tmp_path):
    entries = {"a": {"dtype": "U8", "shape": [3], "data_offsets": [0, 3]}}
    (tmp_path / "old").write_bytes(pack(entries, b"\1\2\3", aligned=False, metadata={"version": "0.19.1"}))
    assert wp.open(tmp_path / "old")["a"].numpy().tolist() == [1, 2, 3]


def test_a_pack_that_lost_exactly_its_padding_is_not_taken_for_an_old_one(tmp_path):
    entries = {"a": {"dtype": "U8", "shape": [256], "data_offsets": [0, 256]}}
    whole, unpadded = (pack(entries, b"\1" * 256, aligned=flag, metadata={"version": "0.20.1"}) for flag in (1, 0))
    (tmp_path / "cut").write_bytes(whole[: len(unpadded)])
    with pytest.raises(wp.WeightportError, match="truncated"):
        wp.open(tmp_path / "cut")


def test_newer_bools_quantized_tensors_and_scalars(tmp_path):
    entries = {
        "mask": {"dtype": {"Bool": "U32"}, "shape": [2], "data_offsets": [0, 8]},
        "q": {"dtype": {"QFloat": {"value": "Q8S"}}, "shape": [2, 2], "data_offsets": [256, 264]},
    }
    (tmp_path / "a").write_bytes(pack(entries, b"\0\0\0\0\1".ljust(264, b"\0"), scalars={"step": {"UInt": 5}}))
    checkpoint = wp.open(tmp_path / "a")
    assert_same(checkpoint["mask"].numpy(), np.array([False, True]))
    assert (checkpoint["q"].shape, str(checkpoint["q"].dtype), checkpoint["q"].nbytes) == ((2, 2), "QFloat", 8)
    assert checkpoint.extras == {"step": 5}


def module_record():
    conv = {"weight": parameter(distinct(2, 1, 3, 3)), "bias": None, "stride": [None, None], "groups": None}
    return {"conv": conv, "blocks": [{"Mlp": {"weight": parameter(distinct(3, 2), "ps5gt2bv7a3nc")}}, None], "none": []}


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_record_keeps_its_skeleton_and_ids_through_safetensors(tmp_path, compress):
    (tmp_path / "in").write_bytes(compress(record(module_record())))
    with wp.open(tmp_path / "in") as checkpoint:
        assert_same(checkpoint.arrays(), {"conv.weight": distinct(2, 1, 3, 3), "blocks.0.Mlp.weight": distinct(3, 2)})
        assert checkpoint.metadata["weightport.convention"] == "burn"
    wp.convert(tmp_path / "in", tmp_path / "a.safetensors")
    wp.convert(tmp_path / "a.safetensors", tmp_path / "out.mpk")
    data = (tmp_path / "out.mpk").read_bytes()
    assert data.startswith(b"\x83\xa8metadata") and data.endswith(b"\xa2_b\x90")
    assert msgpack.unpackb(data)["item"] == msgpack.unpackb(record(module_record()))["item"]


def test_parameters_that_are_described_alike_keep_their_own_bytes_and_ids(tmp_path):
    arrays = {f"w{seed}": distinct(*shape, seed=seed) for seed, shape in enumerate([(2, 3), (3, 2), (2, 3)] * 100)}
    ids = {name: base64.b32hexencode(array.tobytes()[:8]).decode()[:13].lower() for name, array in arrays.items()}
    item = {name: parameter(array, ids[name]) for name, array in arrays.items()}
    (tmp_path / "in").write_bytes(record(item))
    wp.convert(tmp_path / "in", tmp_path / "out.mpk")
    assert msgpack.unpackb((tmp_path / "out.mpk").read_bytes(), use_list=False)["item"] == item


def test_a_fresh_record_supplies_the_skeleton(tmp_path):
    (tmp_path / "fresh").write_bytes(record(module_record()))
    weights = {"conv.weight": distinct(2, 1, 3, 3, seed=1), "blocks.0.Mlp.weight": distinct(3, 2, seed=1)}
    filled, _ = wp.load(weights, into=wp.open(tmp_path / "fresh").tree())
    wp.save(filled, tmp_path / "out.mpk")
    item = msgpack.unpackb((tmp_path / "out.mpk").read_bytes())["item"]
    assert (item["conv"]["stride"], item["blocks"][1], item["none"]) == ([None, None], None, [])
    assert item["conv"]["weight"]["param"]["bytes"] == weights["conv.weight"].tobytes()


def test_flat_names_become_structs_vecs_and_a_convolutions_constants(tmp_path):
    wp.save({"layers.0.weight": distinct(2, 1, 3, 3), "layers.2.weight": distinct(2, 2)}, tmp_path / "a.mpk")
    conv, gap, linear = msgpack.unpackb((tmp_path / "a.mpk").read_bytes())["item"]["layers"]
    assert (conv["stride"], conv["kernel_size"], conv["dilation"], gap) == (*[[None, None]] * 3, None)
    assert list(linear) == ["weight"]
    assert linear["weight"]["param"] == {"bytes": distinct(2, 2).tobytes(), "shape": [2, 2], "dtype": "F32"}
    assert len({conv["weight"]["id"], linear["weight"]["id"]}) == 2 and len(conv["weight"]["id"]) == 13


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\3f32\3i32\x5cburn_core::record::file::BinFileRecorder<" + SETTINGS.encode(), "bincode"),
        (record({"w": {"id": "a", "param": {"value": [1.0], "shape": [1]}}}), "burn before 0.14"),
        (record({"w": parameter(distinct(2), dtype="F64")}), "'w' is float64 .2. but has 8 bytes"),
        (gzip.compress(record({"w": parameter(distinct(900))}))[:-9], "truncated"),
        (pack({}, b"", version=2), "version 2"),
        (pack({"w": {"dtype": "F32"}}, b""), "index is malformed"),
        (pack({"w": {"dtype": "F8", "shape": [1], "data_offsets": [0, 1]}}, b"1"), "unknown dtype 'F8'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_cannot_read_is_refused_by_name(tmp_path, data, message):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(tmp_path / "bad")
