"""Every kind of layer gives torch's outputs in every framework, with no recipe, and comes back again."""

import numpy as np
import pytest

import weightport as wp
from tests.frameworks.twins import TORCH, TWINS, example

MATRIX = [(framework, case) for framework, twin in TWINS.items() for case in twin.layers]


@pytest.mark.parametrize(("framework", "case"), MATRIX)
def test_layer_matches_torch_both_ways(framework, case):
    twin, reference, x = TWINS[framework], TORCH.build(case), example(case)
    expected = TORCH.run(case, reference, x)

    layer, report = wp.load(reference, into=twin.build(case))
    np.testing.assert_allclose(twin.run(case, layer, x), expected, atol=2e-5)
    assert not report.missing and not report.unused

    back, _ = wp.load(layer, into=TORCH.build(case, seed=1))
    np.testing.assert_allclose(TORCH.run(case, back, x), expected, atol=2e-5)
