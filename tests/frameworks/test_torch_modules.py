"""What torch's own loading does besides copying values, and buffers that no file has."""

from itertools import permutations

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import weightport as wp


class Cached(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.refresh()

    def refresh(self, *_):
        self.doubled = 2 * self.weight.detach()


class Hooked(Cached):
    def __init__(self):
        super().__init__()
        self.register_load_state_dict_post_hook(Cached.refresh)


class Overriding(Cached):
    def _load_from_state_dict(self, *arguments):
        super()._load_from_state_dict(*arguments)
        self.refresh()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("layer", [Hooked, Overriding])
def test_a_module_gets_to_react_to_its_new_weights(layer, device):
    source = nn.Sequential(layer())
    with torch.device(device):
        model = nn.Sequential(layer())
    assert torch.equal(wp.load(source, into=model)[0][0].doubled, source[0].doubled)


@pytest.mark.parametrize("architecture", ["gemma2", "bert"])
def test_a_transformers_model_on_meta_gets_the_buffers_that_no_file_has(architecture):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "vocab_size": 9, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(architecture, **sizes, num_attention_heads=2, num_key_value_heads=2)
    source, ids = transformers.AutoModel.from_config(config).eval(), torch.tensor([[3, 1, 4, 1, 5]])
    with torch.device("meta"):
        abstract = transformers.AutoModel.from_config(config).eval()
    model, report = wp.load(source, into=abstract)
    assert torch.equal(model(ids)[0], source(ids)[0])
    assert sorted(report.initialized) == sorted(name for name, _ in source.named_buffers())
    assert all(buffer.is_meta for buffer in abstract.buffers())


class Positions(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("positions", torch.arange(3), persistent=False)

    def reset_parameters(self):
        super().reset_parameters()
        if hasattr(self, "positions"):
            self.positions.copy_(torch.arange(3))


def test_computing_a_buffer_leaves_the_weights_alone():
    model = Positions()
    model.positions, bias = model.positions.to("meta"), model.bias.clone()
    loaded, report = wp.load({"weight": torch.eye(2)}, into=model, allow_missing="bias")
    assert loaded.positions.tolist() == [0, 1, 2] and report.initialized == ["positions"]
    assert torch.equal(loaded.bias, bias)


def test_a_gradient_follows_its_parameter_to_a_new_dtype():
    model = nn.Linear(2, 2)
    model(torch.ones(2)).sum().backward()
    wp.load(nn.Linear(2, 2), into=model, dtype="bfloat16")
    assert model.bias.grad.dtype == torch.bfloat16 and model.bias.grad.tolist() == [1, 1]


def test_tied_tensors_that_are_distinct_objects_stay_so():
    model = nn.ParameterDict({"a": torch.zeros(2)})
    model["b"] = other = nn.Parameter(model["a"].data)
    wp.load({"a": torch.ones(2)}, into=model)
    assert model["b"] is other and other.tolist() == [1, 1]


def test_a_batch_counter_is_neither_required_nor_in_the_way():
    norm, frozen = nn.BatchNorm1d(2), nn.BatchNorm1d(2)
    frozen.num_batches_tracked = None
    assert wp.load(frozen, into=norm)[1].initialized == ["num_batches_tracked"]
    assert wp.load(norm, into=frozen)[1].dropped == ["num_batches_tracked"]


@pytest.mark.parametrize(("stored", "wanted"), list(permutations(["float16", "bfloat16", "float32"], 2)))
def test_a_cast_into_torch_gives_the_bits_of_a_cast_into_numpy(stored, wanted):
    scales = torch.logspace(-9, 4, 50_000)
    values = {"many": (2 * torch.rand(50_000) - 1) * scales, "special": torch.tensor([torch.nan, -torch.inf, 1])}
    source = {name: tensor.to(getattr(torch, stored)) for name, tensor in values.items()}
    expected, _ = wp.load(source, into=wp.open(values).arrays(), dtype=wanted)
    found, _ = wp.load(source, into=values, dtype=wanted)
    np.testing.assert_equal(*({k: v.tobytes() for k, v in wp.open(one).arrays().items()} for one in (found, expected)))


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.init_non_persistent_buffers()

    def init_non_persistent_buffers(self):
        self.register_buffer("mask", torch.eye(2, device=self.weight.device), persistent=False)


def test_a_buffer_may_be_made_on_the_device_of_a_weight():
    with torch.device("meta"):
        abstract = Masked()
    assert torch.equal(wp.load(Masked(), into=abstract)[0].mask, torch.eye(2))
