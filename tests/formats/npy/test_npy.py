import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import weightport as wp


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_one_record_is_a_bare_tensor(tmp_path, version):
    array = np.arange(6.0).reshape(2, 3).T
    with open(tmp_path / "a", "wb") as file:
        np.lib.format.write_array(file, array, version)
    checkpoint = wp.open(tmp_path / "a")
    assert (checkpoint.format, list(checkpoint)) == ("npy", [""])
    assert_array_equal(checkpoint.tree(), array, strict=True)


@pytest.mark.parametrize("preamble", [b"", b'{"width": 3}\n'])
def test_equinox_leaves_are_numbered(tmp_path, preamble):
    linear = eqx.nn.Linear(2, 3, dtype=jnp.bfloat16, key=jax.random.key(0))
    with open(tmp_path / "model.eqx", "wb") as file:
        file.write(preamble)
        eqx.tree_serialise_leaves(file, (linear, 0.5))
    checkpoint = wp.open(tmp_path / "model.eqx")
    assert (checkpoint.format, list(checkpoint)) == ("npy-sequence", ["0", "1", "2"])
    for tensor, leaf in zip(checkpoint.values(), (linear.weight, linear.bias, 0.5), strict=True):
        assert_array_equal(tensor.numpy(), np.asarray(leaf), strict=True)
    assert checkpoint.extras == ({"hyperparameters": {"width": 3}} if preamble else {})


@pytest.mark.parametrize("length", [7, 50, 500])
def test_a_truncated_file(tmp_path, length):
    np.save(tmp_path / "a.npy", np.ones(100))
    (tmp_path / "a.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:length])
    with pytest.raises(wp.WeightportError, match=r"a\.npy is truncated"):
        wp.open(tmp_path / "a.npy")


def test_objects_are_refused_unread(tmp_path):
    np.save(tmp_path / "a.npy", {"w": 1})
    with pytest.raises(wp.WeightportError, match="never unpickled"):
        wp.open(tmp_path / "a.npy")
