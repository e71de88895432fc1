import numpy as np
import pytest
import torch
from torch.nn.utils.fusion import fuse_conv_bn_eval

import weightport as wp
from tests.recipes.helpers import rules

NORM = "norm.{weight,bias,running_mean,running_var}"


def random_norm():
    torch.manual_seed(0)
    norm = torch.nn.BatchNorm1d(5, eps=1e-2).eval().requires_grad_(False)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.1, 2)
    return norm


def folded(modules, sources, **arguments):
    op = {"batch_norm": {"eps": 1e-2, **arguments}}
    recipe = rules({"from": sources, "to": "{weight,bias}", "ops": [op]}, otherwise="drop")
    return recipe.plan(torch.nn.ModuleDict(modules).state_dict()).checkpoint.arrays()


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("kind", "axis"), [(torch.nn.Conv1d, 0), (torch.nn.ConvTranspose1d, 1)])
def test_batch_norm_folds_as_torch_does(kind, axis, bias):
    norm, conv = random_norm(), kind(3, 5, 2, bias=bias).eval()
    found = folded({"conv": conv, "norm": norm}, ["conv.{weight,bias}" if bias else "conv.weight", NORM], axis=axis)
    for name, wanted in fuse_conv_bn_eval(conv, norm, transpose=bool(axis)).state_dict().items():
        np.testing.assert_allclose(found[name], wanted, atol=1e-6)


def test_batch_norm_alone_becomes_a_scale_and_a_shift():
    norm, inputs = random_norm(), torch.randn(4, 5)
    found = folded({"norm": norm}, NORM)
    np.testing.assert_allclose(inputs.numpy() * found["weight"] + found["bias"], norm(inputs), atol=1e-5)


def test_a_group_in_the_wrong_order_is_refused():
    norm = random_norm()
    norm.running_mean.neg_()
    with pytest.raises(wp.CastError, match=r"'norm\.running_mean' is not positive"):
        folded({"norm": norm}, "norm.{weight,bias,running_var,running_mean}")
