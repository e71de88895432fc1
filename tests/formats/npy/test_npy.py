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


def test_a_saved_dict_gives_its_arrays(tmp_path):
    tree = {"conv": [np.arange(6.0).reshape(2, 3), np.ones(3)], "step": 3}
    np.save(tmp_path / "a.npy", tree)
    np.savez_compressed(tmp_path / "a.npz", params=tree, bias=np.ones(2))
    assert wp.diff(tmp_path / "a.npy", tree).ok
    assert wp.diff(tmp_path / "a.npz", {"params": tree, "bias": np.ones(2)}).ok
    assert wp.open(tmp_path / "a.npz").extras == {"params.step": 3}


def test_objects_without_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", {"w": 1})
    with pytest.raises(wp.WeightportError, match="holds no tensors"):
        wp.open(tmp_path / "a.npy")
