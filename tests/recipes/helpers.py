import textwrap

import numpy as np

import weightport as wp
from weightport.core.dtypes import dtype_of


def recipe(text):
    return wp.Recipe.from_text(textwrap.dedent(text).lstrip("\n"), "test", "test.yaml")


def rules(*written, **keys):
    return wp.Recipe.from_data({"rules": list(written), **keys})


def counting(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


def headers(shapes, dtype="float32", **details):
    """A checkpoint that fails on any read."""
    return wp.Checkpoint({name: wp.Tensor(tuple(shape), dtype_of(dtype)) for name, shape in shapes.items()}, **details)


def named(*names):
    return headers(dict.fromkeys(names, (2, 3)))


def without_record(checkpoint):
    """The same tensors, as another program would have saved them."""
    return wp.Checkpoint(dict(checkpoint))


def shapes_of(checkpoint):
    return {name: tensor.shape for name, tensor in checkpoint.items()}


def assert_same_bits(found, wanted):
    found, wanted = (wp.open(one).arrays() for one in (found, wanted))
    assert found.keys() == wanted.keys()
    for name, array in wanted.items():
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype), name
        assert found[name].tobytes() == array.tobytes(), name
