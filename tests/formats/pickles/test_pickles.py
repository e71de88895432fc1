import pickle
import tracemalloc
import zipfile

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightport as wp


def torch_file(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data)
    return path


scalars = st.none() | st.booleans() | st.floats(allow_nan=False) | st.text() | st.binary()
keys = st.recursive(scalars | st.integers(-(2**63), 2**63), lambda inner: st.tuples(inner, inner), max_leaves=3)
plain_data = st.recursive(
    scalars | st.integers() | st.sets(keys, max_size=3),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@given(plain_data)
def test_plain_data_reads_as_python_reads_it_in_every_protocol(tmp_path_factory, value):
    folder = tmp_path_factory.mktemp("plain")
    for protocol in range(6):
        path = torch_file(folder / f"{protocol}.pt", pickle.dumps({"value": value, "again": value}, protocol))
        assert wp.open(path).extras == {"value": value, "again": value}


@pytest.mark.parametrize("protocol", range(6))
def test_a_bare_pickle_of_numpy_and_jax_arrays(tmp_path, protocol):
    a = np.arange(24).reshape(2, 3, 4)
    arrays = {
        "c": a,
        "fortran": np.asfortranarray(a),
        "permuted": a.transpose(1, 0, 2),
        "big": a.astype(">f4"),
        "bfloat16": a.astype(ml_dtypes.bfloat16),
        "empty": np.zeros((0, 2), bool),
        "scalar": np.array(1.5),
        "jax": jnp.arange(3.0),
    }
    ragged = np.array([a, "text"], object)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({**arrays, "ragged": ragged, "day": np.datetime64(1, "D")}, protocol))
    checkpoint = wp.open(tmp_path / "a.pkl")
    assert (checkpoint.format, list(checkpoint)) == ("pickle", [*arrays, "ragged.0"])
    for name, array in arrays.items():
        assert checkpoint[name].dtype.name == array.dtype.name
        np.testing.assert_array_equal(checkpoint[name].numpy(), np.asarray(array))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("wrap", [list, tuple, lambda arrays: arrays[0], lambda arrays: {"w": arrays[0]}])
def test_protocol_0_keeps_an_array_on_one_line_which_windows_ended_in_crlf(tmp_path, newline, wrap):
    tree = wrap([np.arange(300_000, dtype=np.float32)])
    (tmp_path / "a").write_bytes(pickle.dumps(tree, 0).replace(b"\n", newline))
    assert wp.diff(tmp_path / "a", tree).ok


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_a_bare_pickles_long_arrays_stay_in_the_file(tmp_path, protocol):
    tree = {"a": np.arange(10**6), "b": np.asfortranarray(np.arange(600.0).reshape(20, 30)), "bytes": b"x" * 2000}
    (tmp_path / "a").write_bytes(pickle.dumps(tree, protocol))
    wp.open(tmp_path / "a")  # Imports the reader.
    tracemalloc.start()
    checkpoint = wp.open(tmp_path / "a")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6
    assert wp.diff(checkpoint, tree).ok and checkpoint.extras == {"bytes": tree["bytes"]}


def test_numpy_1_names_its_helpers_differently(tmp_path):
    data = pickle.dumps({"a": np.arange(3), "x": np.float32(2)}, 2).replace(b"numpy._core", b"numpy.core")
    checkpoint = wp.open(torch_file(tmp_path / "a.pt", data))
    assert (checkpoint["a"].numpy().tolist(), checkpoint.extras) == ([0, 1, 2], {"x": 2.0})


def test_a_bare_pickle_without_tensors_is_no_checkpoint(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"call": print}))
    with pytest.raises(wp.WeightportError, match="holds no tensors"):
        wp.open(tmp_path / "a.pkl")


def doubled(leaf, times=60):
    for _ in range(times):
        leaf = (leaf, leaf)
    return pickle.dumps(leaf, 2)[2:-1]


LONG_TEXT = pickle.dumps("x" * 1_000_000, 2)[2:-1]
BOMBS = {
    "shared containers": (doubled(0), "repeated values"),
    "shared arrays": (doubled(np.ones(1)), "repeated values"),
    "shared key": (b"}" + doubled(0) + b"Ns", "repeated values"),
    "shared text": (b"](" + LONG_TEXT + b"h\0" * 10_000 + b"e", "repeated values"),
    "long names": (b"}" + LONG_TEXT + b"](" + b"]" * 10_000 + b"es", "bytes of names"),
    "deep lists": (b"]" * 100_000 + b"a" * 99_999, "levels of nesting"),
    "deep key": (b"})" + b"\x85" * 200_000 + b"Ns", "levels of nesting"),
    "open marks": (b"(" * 1_000_000, "levels of nesting"),
    "endless containers": (b"\x8f" * 5_000_000, "pickled containers"),
    "endless stack": (b"N" * 5_000_000, "unfinished values"),
    "endless instructions": (b"N0" * 2_600_000, "pickle instructions"),
    "far memo": (b"Nr\xff\xff\xff\x7f", "memo entries"),
    "long bytes": (b"\x8e" + (1 << 40).to_bytes(8, "little"), "truncated"),
    "long integer": (b"\x8b" + (10**6).to_bytes(4, "little") + b"\1" * 10**6, "bytes in an integer"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_by_the_limit_that_it_passes(tmp_path, name):
    body, message = BOMBS[name]
    path = torch_file(tmp_path / "bomb.pt", b"\x80\2" + body + b".")
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(path)


def test_integer_keys_with_one_hash_are_not_hashed(tmp_path):
    colliding = dict.fromkeys(n * (2**61 - 1) for n in range(16, 19))
    extras = wp.open(torch_file(tmp_path / "a.pt", pickle.dumps({"d": colliding}))).extras
    assert len({hash(key) for key in extras["d"]}) == 3


def test_a_large_vocabulary_is_no_bomb(tmp_path):
    words = [f"word{n}" for n in range(100_000)]
    state = {
        "words": words,
        "index": {word: n for n, word in enumerate(words)},
        "merges": list(zip(words, words, strict=True)),
    }
    assert wp.open(torch_file(tmp_path / "a.pt", pickle.dumps(state, 2))).extras == state


def test_a_name_with_a_lone_surrogate_can_be_converted(tmp_path):
    path = torch_file(tmp_path / "a.pt", pickle.dumps({"w\udc80": np.ones(1)}, 2))
    wp.convert(path, tmp_path / "a.safetensors")
    assert list(wp.open(tmp_path / "a.safetensors")) == ["w\\udc80"]


def test_an_array_of_a_new_kind_of_dtype_blocks_nothing(tmp_path):
    state = {"w": np.ones(1), "words": np.array(["a"], np.dtypes.StringDType())}
    checkpoint = wp.open(torch_file(tmp_path / "a.pt", pickle.dumps(state, 2)))
    assert (list(checkpoint), list(checkpoint.extras)) == (["w"], ["words"])
