"""What the tests need to write a pair of small models in a few lines."""

import numpy as np
import torch
from torch import nn

import weightport as wp


def randomized(model):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim > 1 else 0.3, generator=generator)
            tensor += name.endswith("running_var") * 2
        else:
            tensor.random_(1000, generator=generator)
    return model.eval()


def example(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def on(x):
    return torch.no_grad()(lambda model: model(torch.as_tensor(x)))


def arrays(model):
    return wp.open(model).arrays()


def assert_same(found, expected):
    assert found.keys() >= expected.keys()
    assert [name for name, value in expected.items() if not np.array_equal(found[name], value)] == []


class Net(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if torch.is_tensor(member) else member)

    def forward(self, x):
        return self.function(self, x)
