"""The ports are the yardstick for comparison and inference, so they are checked against transformers alone."""

import functools
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.ports import DEVELOPMENT, HELD_OUT, Cause, build, to_numpy

every_port = pytest.mark.parametrize("name", DEVELOPMENT + HELD_OUT)
tiny = functools.cache(build)


def error_of(case):
    expected = to_numpy(case.run_reference(case.reference)).astype(np.float64)
    actual = to_numpy(case.run(case.loaded()))
    assert (actual.shape, actual.dtype) == (expected.shape, case.dtype)
    return np.linalg.norm(actual.astype(np.float64) - expected) / np.linalg.norm(expected)


@every_port
def test_port_matches_its_reference(name):
    assert error_of(tiny(name)) < 5e-6
