"""A decoder with grouped heads and normalized queries, whose rotary tables are made far from where they are used."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.comparison.models import compare, edited, noise, randomized, verdict

SIZE = 8


def interleave(rows):
    return rows.unflatten(0, (-1, 2, SIZE // 2)).transpose(1, 2).flatten(0, 2)


class Tables(nn.Module):
    base = 10_000

    def forward(self, length):
        angles = torch.arange(length)[:, None] * self.base ** -(torch.arange(SIZE // 2) / (SIZE // 2))
        return angles.cos(), angles.sin()


class Attention(nn.Module):
    interleaved, tiled, causal = False, False, True

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(32, width, bias=False) for width in (32, 16, 16, 32))
        self.q_norm = nn.RMSNorm(SIZE, eps=1e-6)

    def forward(self, x, cos, sin):
        q, k, v = (layer(x).unflatten(-1, (-1, SIZE)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        q, k = self.rotate(self.q_norm(q), cos, sin), self.rotate(k, cos, sin)
        k, v = (x.repeat(1, 2, 1, 1) if self.tiled else x.repeat_interleave(2, 1) for x in (k, v))
        return self.o(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))

    def rotate(self, x, cos, sin):
        a, b = (x[..., ::2], x[..., 1::2]) if self.interleaved else x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = Tables()
        self.layers = nn.ModuleList(Attention() for _ in range(2))

    def forward(self, x):
        tables = self.tables(x.shape[1])
        for layer in self.layers:
            x = x + layer(x, *tables)
        return x


def permute(model, names=("q", "k", "q_norm")):
    for layer in model.layers:
        layer.interleaved = True
        for name in names:
            weight = layer.get_submodule(name).weight
            weight.copy_(interleave(weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("path", "name", "value", "kind"),
    [
        ("layers.1", "causal", True, None),
        ("layers.1", "causal", False, "attention_mask"),
        ("layers.0", "interleaved", False, "rope_pairing"),
        ("layers.0", "tiled", True, "heads"),
        ("layers.0.q_norm", "eps", 0.1, "epsilon"),
        ("tables", "base", 500_000, "rope_base"),
    ],
)
def test_a_port_with_interleaved_pairs(path, name, value, kind, dtype):
    reference = randomized(Decoder())
    port = edited(reference, permute).to(dtype)
    setattr(port.get_submodule(path), name, value)
    assert verdict(compare(reference, port, noise(2, 12, 32))) == (kind and (path, kind))


def test_keys_left_in_the_other_order():
    reference = randomized(Decoder())
    port = edited(reference, lambda model: permute(model, ("q", "q_norm")))
    assert verdict(compare(reference, port, noise(2, 12, 32))) == ("layers.0", "rope_pairing")


def test_a_base_that_barely_matters():
    reference = randomized(Decoder())
    port = edited(reference, lambda model: setattr(model.tables, "base", 20_000))
    assert verdict(compare(reference, port, noise(2, 3, 32))) == ("tables", "rope_base")
