import ml_dtypes
import msgpack
import numpy as np
import pytest
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st

import weightport as wp
from tests.formats.arrays import assert_same, awkward, distinct
from weightport.formats import flax

leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=300),
    st.binary(max_size=300),
    st.complex_numbers(allow_nan=False),
    st.builds(
        lambda shape, dtype: distinct(*shape, dtype=dtype),
        st.lists(st.integers(0, 20), max_size=3),
        st.sampled_from([np.float32, np.int16, np.bool_, np.complex64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]),
    ),
)
keys = st.text("abc/é0", min_size=1, max_size=40)
trees = st.dictionaries(keys, st.recursive(leaves, lambda below: st.dictionaries(keys, below)), min_size=1, max_size=20)


@given(trees)
def test_we_read_and_write_the_bytes_that_flax_does(tmp_path, tree):
    data = serialization.to_bytes(tree)
    (tmp_path / "theirs").write_bytes(data)
    with wp.open(tmp_path / "theirs") as checkpoint:
        assert_same(checkpoint.tree(), tree)
        wp.save(checkpoint, tmp_path / "ours.msgpack")
    assert (tmp_path / "ours.msgpack").read_bytes() == data


def test_flax_restores_awkward_arrays(tmp_path):
    tree = {**awkward(), "float8": distinct(5, dtype=ml_dtypes.float8_e4m3fn)}
    wp.save(tree, tmp_path / "a.msgpack")
    assert_same(serialization.msgpack_restore((tmp_path / "a.msgpack").read_bytes()), tree)


def test_our_metadata_and_containers_are_invisible_to_flax(tmp_path):
    tree = {"layers": [{"kernel": distinct(2, 3)}, {"kernel": distinct(3, 1)}], "pair": (1, None), "by_id": {7: 2**70}}
    wp.save(tree, tmp_path / "a.msgpack", metadata={"run": "b"})
    data = (tmp_path / "a.msgpack").read_bytes()
    assert list(serialization.msgpack_restore(data)) == list(tree)
    assert_same(serialization.from_bytes(tree, data)["layers"], tree["layers"])
    with wp.open(tmp_path / "a.msgpack") as checkpoint:
        assert_same(checkpoint.tree(), tree)
        assert checkpoint.metadata["run"] == "b"


def test_chunked_arrays_both_ways(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 100)
    monkeypatch.setattr(flax, "_MAX_CHUNK_BYTES", 100)
    array = distinct(7, 11).T
    data = serialization.to_bytes({"big": array})
    (tmp_path / "theirs").write_bytes(data)
    assert_same(wp.open(tmp_path / "theirs")["big"][2:9:3, ::-2].numpy(), array[2:9:3, ::-2])
    wp.save({"big": array}, tmp_path / "ours.msgpack")
    assert (tmp_path / "ours.msgpack").read_bytes() == data


def test_a_bare_array_has_the_empty_name(tmp_path):
    wp.save(distinct(3), tmp_path / "a.msgpack")
    assert (tmp_path / "a.msgpack").read_bytes() == serialization.to_bytes(distinct(3))
    assert_same(wp.open(tmp_path / "a.msgpack").arrays(), {"": distinct(3)})


def test_a_folder_gives_its_highest_checkpoint(tmp_path):
    for step in (9, 10, "tmp"):
        (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes({"step": step, "w": distinct(2)}))
    assert wp.open(tmp_path).extras["step"] == 10


@pytest.mark.parametrize(("leaf", "convention"), [("kernel", "linen"), ("weight", None), ("w", None)])
def test_the_convention_is_claimed_only_for_flax_names(tmp_path, leaf, convention):
    (tmp_path / "a").write_bytes(serialization.to_bytes({"fc": {leaf: distinct(2, 2)}}))
    assert wp.open(tmp_path / "a").metadata.get("weightport.convention") == convention


def array_extension(*fields):
    return msgpack.ExtType(1, msgpack.packb(fields))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (msgpack.packb({"w": array_extension([3], "float32", b"1234")}), "'w' is float32 .3. but has 4 bytes"),
        (msgpack.packb({"w": array_extension([1], "object", b"12345678")}), "unknown dtype 'object'"),
        (msgpack.packb({"w": array_extension([-1, -1], "uint8", b"1")}), "impossible shape"),
        (msgpack.packb({"w": {"__msgpack_chunked_array__": True, "shape": {"0": 2}}}), "chunks of tensor 'w'"),
        (msgpack.packb({"w": 1}) + b"more", "4 bytes follow"),
        (b"\x81\xa1a" * 1000 + b"\x01", "levels of nesting"),
        (b"\x81\xa1a" + b"\xc7\x01\x04\x91" * 1000 + b"\x01", "levels of nesting"),
        (b"\x81\xa1a" + b"\xc7\x01\x01\x93" * 1000 + b"\x01", "malformed"),
        (b"\x81\xa1a\xdd\xff\xff\xff\xff", "values in the header is past the limit"),
        (b"\xdf\x00\x0f\x42\x41\xa1a", "1,000,001 entries in one map is past the limit"),
        (b"\x81\xa1a\xdb\xff\xff\xff\xff", "bytes of header is past the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_files_are_refused(tmp_path, data, message):
    (tmp_path / "bad").write_bytes(data)
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(tmp_path / "bad")


def test_a_list_at_the_top(tmp_path):
    layers = [[distinct(2, 3), distinct(3)], {"w": distinct(4)}]
    (tmp_path / "a").write_bytes(serialization.msgpack_serialize(layers))
    assert wp.diff(tmp_path / "a", layers).ok
