"""Right ports may take other routes to the same values. Those pass, and never take the blame for a real fault."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import weightport as wp
from tests.comparison.models import Wrapped, compare, edited, noise, randomized, verdict


class Inlined(nn.Module):
    """Runs the head's code itself, so that no module's right result vouches for the steps in it."""

    def __init__(self, head, tail):
        super().__init__()
        self.head, self.tail = head, tail

    def forward(self, x):
        return self.tail(self.head.code(self.head.inner, x) if isinstance(self.head, Wrapped) else self.head(x))


class ScaledLinear(nn.Linear):
    def forward(self, x):
        return 3 * super().forward(x)


class Router(nn.Linear):
    order = (0, 1)

    def forward(self, x):
        return tuple(part[..., self.order] for part in super().forward(x).softmax(-1).topk(2))


class Cell(nn.Module):
    """An LSTM's step with one bias."""

    def __init__(self, lstm):
        super().__init__()
        self.inputs, self.hidden = lstm.weight_ih_l0, lstm.weight_hh_l0
        self.bias = nn.Parameter(lstm.bias_ih_l0 + lstm.bias_hh_l0)

    def forward(self, x, h, c):
        i, f, g, o = (x @ self.inputs.T + h @ self.hidden.T + self.bias).chunk(4, -1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


def unroll(cell, x):
    states = [(torch.zeros(len(x), 8, dtype=x.dtype),) * 2]
    for step in x.unbind(1):
        states.append(cell(step, *states[-1]))
    return torch.stack([h for h, _ in states[1:]], 1)


def scale_applied_later():
    reference, plain = randomized(ScaledLinear(8, 8)), nn.Linear(8, 8)
    plain.load_state_dict(reference.state_dict())
    return reference, Wrapped(plain, lambda layer, x: 3 * layer(x))


def cell_in_a_loop():
    lstm = randomized(nn.LSTM(8, 8, batch_first=True))
    return Wrapped(lstm, lambda lstm, x: lstm(x)[0]), Wrapped(Cell(copy.deepcopy(lstm)), unroll)


def weight_norm_folded():
    reference = randomized(nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 6, 3, padding=1)))
    port = nn.Conv1d(6, 6, 3, padding=1)
    port.load_state_dict({"weight": reference.weight * (1 + 1e-7), "bias": reference.bias})
    return reference, port


def experts_chosen_in_another_order():
    def mix(router, x):
        weights, chosen = router(x)
        return x * (weights * (chosen + 1)).sum(-1, keepdim=True)

    reference = Wrapped(randomized(Router(8, 5)), mix)
    return reference, edited(reference, lambda port: setattr(port.inner, "order", (1, 0)))


ROUTES = [scale_applied_later, cell_in_a_loop, weight_norm_folded, experts_chosen_in_another_order]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_another_route_passes_and_leaves_the_blame_to_a_real_fault(route, dtype):
    tail = randomized(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)))
    reference, port = (Inlined(head, copy.deepcopy(tail)) for head in route())
    right = compare(reference, port.to(dtype), noise(2, 6, 8))
    right.assert_ok()
    assert right.unused_weights == right.unmatched_weights == ()
    port.tail[1].weight.data = port.tail[1].weight.T.clone()
    assert verdict(compare(reference, port, noise(2, 6, 8))) == ("tail.1", "transposed")


class Formula(nn.Module):
    def __init__(self, code, weight):
        super().__init__()
        self.code, self.weight = code, nn.Parameter(weight)

    def forward(self, x):
        return self.code(x, self.weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("apply", "shape", "prepare"),
    [
        (torch.mul, (16,), lambda weight: -weight.exp()),
        (torch.add, (16,), lambda weight: (5 * weight).sin()),
        (F.linear, (16, 16), lambda weight: weight + 0.2 * weight.T),
    ],
)
def test_a_weight_that_the_port_computed_beforehand_passes(apply, shape, prepare, dtype):
    weight = noise(*shape)
    reference = Formula(lambda x, weight: apply(x, prepare(weight)), weight)
    compare(reference, Formula(apply, prepare(weight)).to(dtype), noise(9, 16, seed=2)).assert_ok()


def test_signs_that_cancel_across_an_activation_pass_in_bfloat16():
    reference = randomized(nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)))
    port = edited(reference, lambda port: [weight.neg_() for weight in (port[0].weight, port[0].bias, port[2].weight)])
    compare(reference, port.bfloat16(), noise(9, 16)).assert_ok()


def test_a_variance_from_the_mean_square_passes():
    class OnePassNorm(nn.LayerNorm):
        def forward(self, x):
            mean = x.mean(-1, keepdim=True)
            return (x - mean) * (x.square().mean(-1, keepdim=True) - mean**2 + self.eps).rsqrt() * self.weight

    reference, x = randomized(nn.LayerNorm(16, bias=False)), 30 + noise(40, 16)
    comparison = compare(reference, randomized(OnePassNorm(16, bias=False)), x)
    assert comparison.ok
    assert comparison.output_error > 2e-5
    assert verdict(compare(reference, randomized(OnePassNorm(16, 1e-2, bias=False)), x)) == ("", "epsilon")


def test_a_table_without_its_padding_rows_has_a_twin():
    reference = randomized(nn.Embedding(37, 8))
    port = nn.Embedding.from_pretrained(reference.weight[2:].clone())
    ids = torch.arange(9)
    comparison = wp.compare(wp.trace(reference, lambda m: m(ids + 2)), wp.trace(port, lambda m: m(ids)))
    assert comparison.unused_weights == comparison.unmatched_weights == ()


@pytest.mark.parametrize(
    "finish",
    [lambda y: y.argmax(-1), lambda y: 1000 + y.mean(), lambda y: (y > 0).float(), lambda y: 0 * y],
    ids=["argmax", "mean", "threshold", "zeros"],
)
def test_a_coarse_result_excuses_no_fault(finish):
    reference, x = randomized(nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 5))), noise(4, 8)
    port = edited(reference, lambda model: setattr(model[1], "approximate", "tanh"))
    traces = [wp.trace(model, lambda model: finish(model(x))) for model in (reference, port, reference)]
    assert verdict(wp.compare(*traces[:2])) == ("1", "activation")
    assert wp.compare(*traces[::2])


def test_a_fault_that_one_layer_dilutes_does_not_raise_the_tolerance():
    class Gated(nn.Module):
        def __init__(self, error):
            super().__init__()
            self.error, self.gate, self.last = error, nn.Linear(16, 16), nn.Linear(16, 16)

        def forward(self, x):
            x = x + self.error * noise(9, 16, seed=3).to(x.dtype)
            return self.last(x * self.gate(x))

    reference, port = (edited(randomized(Gated(error)), lambda model: model.gate.bias.fill_(3)) for error in (0, 0.05))
    assert compare(reference, copy.deepcopy(reference).bfloat16(), noise(9, 16))
    assert not compare(reference, port.bfloat16(), noise(9, 16))


def test_gates_in_another_order():
    reference, port = cell_in_a_loop()
    for weight in port.parameters():
        weight.data = weight.unflatten(0, (4, -1))[[0, 2, 1, 3]].flatten(0, 1)
    comparison = compare(reference, port, noise(2, 6, 8))
    assert verdict(comparison) == ("inner", "swapped")
    assert "the port uses the reference's input, cell, forget, output" in comparison.first.cause
