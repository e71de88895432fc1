"""Right ports pass however they are built; wrong inputs and outputs never do."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import weightport as wp
from tests.comparison.models import (
    Attention,
    Encoder,
    EncoderPort,
    Lambda,
    RawAttention,
    Wrapped,
    compare,
    convnet,
    edited,
    noise,
    randomized,
    text,
    verdict,
)

PRECISIONS = pytest.mark.parametrize(
    ("reference_dtype", "dtype"),
    [
        (torch.float32, torch.float32),
        (torch.float32, torch.bfloat16),
        (torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.float64, torch.float32),
    ],
    ids=str,
)


def without_key_bias(port):
    for block in port.blocks:
        block.attn.k.bias = None


def with_scale_folded(port):
    for block in port.blocks:
        block.attn.scale = 1.0
        block.attn.q.weight /= 2
        block.attn.q.bias /= 2


def with_value_bias_folded(port):
    for block in port.blocks:
        block.attn.o.bias += block.attn.o.weight @ block.attn.v.bias
        block.attn.v.bias = None


def with_gain_folded(port):
    for block in port.blocks:
        block.up.bias += block.up.weight @ block.n2.bias
        block.up.weight *= block.n2.weight
        block.n2 = nn.LayerNorm(16, elementwise_affine=False)


def with_hidden_units_shuffled(port):
    order = torch.randperm(40, generator=torch.Generator().manual_seed(0))
    for block in port.blocks:
        block.up.load_state_dict({name: tensor[order] for name, tensor in block.up.state_dict().items()})
        block.down.weight.copy_(block.down.weight[:, order])


REWRITES = [without_key_bias, with_scale_folded, with_value_bias_folded, with_gain_folded, with_hidden_units_shuffled]


@PRECISIONS
@pytest.mark.parametrize("attention", [Attention, RawAttention])
def test_a_right_port_passes(attention, reference_dtype, dtype):
    reference = randomized(Encoder())
    port = EncoderPort(reference, attention).to(dtype)
    comparison = compare(reference.to(reference_dtype), port, *text())
    comparison.assert_ok()
    assert comparison
    assert comparison.first is None
    assert comparison.coverage == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rewrite", REWRITES)
def test_the_same_function_written_otherwise_passes(rewrite, dtype):
    reference = randomized(Encoder())
    compare(reference, edited(EncoderPort(reference), rewrite).to(dtype), *text()).assert_ok()


@pytest.mark.parametrize("rewrite", [without_key_bias, with_gain_folded])
def test_a_harmless_rewrite_does_not_take_the_blame(rewrite):
    reference = randomized(Encoder())
    port = edited(EncoderPort(reference), rewrite)
    port.blocks[1].attn.masks = False
    assert verdict(compare(reference, port, *text())) == ("blocks.1.attn", "attention_mask")


@PRECISIONS
def test_batch_norm_folded_into_a_convolution_passes(reference_dtype, dtype):
    reference, port = convnet(), convnet()
    port[0], port[1] = nn.utils.fuse_conv_bn_eval(port[0], port[1]), nn.Identity()
    compare(reference.to(reference_dtype), port.to(dtype), noise(2, 3, 16, 16)).assert_ok()


def test_a_port_that_loops_over_the_batch_passes():
    model, x = convnet(), noise(3, 3, 16, 16)
    looped = wp.trace(model, lambda model: torch.cat([model(row[None]) for row in x]))
    wp.compare(wp.trace(model, lambda model: model(x)), looped).assert_ok()


def test_a_module_called_many_times():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

        def forward(self, x):
            for _ in range(20):
                x = x + self.norm(self.cell(x)).tanh()
            return x

    reference = randomized(Recurrent())
    assert compare(reference, copy.deepcopy(reference), noise(3, 8)).coverage == 1
    port = edited(reference, lambda model: model.cell.weight.copy_(model.cell.weight.T.clone()))
    assert verdict(compare(reference, port, noise(3, 8))) == ("cell", "transposed")


def test_default_epsilons_of_torch_and_flax():
    from flax import nnx

    reference = randomized(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)))
    rngs = nnx.Rngs(0)
    port = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs), nnx.Linear(8, 8, rngs=rngs))
    x = noise(4, 8)
    for scale in (1, 0.01):
        reference[0].load_state_dict({name: scale * tensor for name, tensor in reference[0].state_dict().items()})
        for theirs, ours in zip(reference, port.layers, strict=True):
            (ours.scale if isinstance(ours, nnx.LayerNorm) else ours.kernel)[...] = theirs.weight.detach().numpy().T
            ours.bias[...] = theirs.bias.detach().numpy()
        comparison = wp.compare(wp.trace(reference, lambda m: m(x)), wp.trace(port, lambda m: m(x.numpy())))
        first = comparison.first
        assert (first.path, first.reference_path, first.fault, first.cause.kind) == ("layers.1", "1", "code", "epsilon")
        assert "the port uses 1e-06 and the reference 1e-05" in first.cause
        assert first.input_error < 1e-6
        actual = np.asarray(port.layers[1](port.layers[0](x.numpy()))) - reference[:2](x).detach().numpy()
        assert first.largest_difference == pytest.approx(np.abs(actual).max(), rel=0.05)
    assert "agrees" in str(comparison)


@pytest.mark.parametrize("change", [lambda x: x + 1e-4, lambda x: noise(2, 3, 16, 16, seed=5), lambda x: x.flip(1)])
def test_other_images_are_reported_as_other_inputs(change):
    x = noise(2, 3, 16, 16)
    comparison = compare(convnet(), convnet(), x, port_inputs=[change(x)])
    assert verdict(comparison) == ("", "input")
    assert comparison.first.fault == "input"


@pytest.mark.parametrize(
    "change",
    [
        lambda ids, keep: (ids.index_fill(1, torch.tensor(2), 0), keep),
        lambda ids, keep: (ids, torch.ones_like(keep)),
        lambda ids, keep: (ids[:, :5], keep[:, :5]),
        lambda ids, keep: (torch.where(keep, ids, 0), keep),
    ],
)
def test_other_text_is_reported_as_other_inputs(change):
    reference = randomized(Encoder())
    assert verdict(compare(reference, EncoderPort(reference), *text(), port_inputs=change(*text()))) == ("", "input")


@pytest.mark.parametrize(
    "finish",
    [lambda y: y.softmax(-1), lambda y: y.T, lambda y: y[:, :-1], lambda y: y.flip(0), lambda y: y * torch.nan],
)
def test_a_result_that_is_changed_at_the_very_end_fails(finish):
    model, x = randomized(nn.Sequential(nn.Linear(6, 6), nn.Tanh())), noise(6, 6)
    assert not compare(model, nn.Sequential(*model, Lambda(finish)), x)


def test_a_run_that_applies_a_wrong_weight_itself_is_not_reported_as_other_inputs():
    reference = Wrapped(randomized(nn.Linear(8, 8)), lambda layer, x: layer(x + reference.offset))
    reference.offset, x = nn.Parameter(noise(8, seed=3)), noise(4, 8)
    port = edited(reference, lambda model: model.offset.zero_())
    found = wp.trace(port, lambda model: model.inner(x + model.offset + 1))
    assert wp.compare(wp.trace(reference, lambda model: model(x)), found).first.fault != "input"


def test_a_forgotten_last_layer_fails():
    model = randomized(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)))
    comparison = compare(model, model[:1], noise(4, 8))
    assert comparison.first.path == ""
    assert comparison.unused_weights == ("1.weight", "1.bias")


def test_unrelated_models_fail():
    assert not compare(convnet(), randomized(nn.Sequential(nn.Flatten(), nn.Linear(768, 10))), noise(2, 3, 16, 16))


def test_nan_on_both_sides_fails():
    model = randomized(nn.Sequential(nn.Linear(8, 8), Lambda(torch.log)))
    assert not compare(model, model, noise(4, 8))


def test_a_model_is_no_trace():
    with pytest.raises(wp.WeightportError, match=r"The reference is a Sequential, not a trace.*weightport\.trace"):
        wp.compare(convnet(), convnet())


LAYERS = {
    "linear": lambda: nn.Linear(12, 12),
    "norm": lambda: nn.LayerNorm(12),
    "rms": lambda: nn.RMSNorm(12, eps=1e-6),
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "softmax": lambda: Lambda(lambda x: 4 * F.softmax(x, -1)),
}


@given(
    st.lists(st.sampled_from(list(LAYERS)), max_size=6),
    st.sampled_from([(12,), (1, 12), (3, 12), (2, 5, 12)]),
    st.data(),
)
def test_random_chains_pass_when_right_and_name_the_layer_when_not(kinds, shape, data):
    reference = randomized(nn.Sequential(nn.Linear(12, 12), *(LAYERS[kind]() for kind in kinds)))
    compare(reference, copy.deepcopy(reference).bfloat16(), noise(*shape)).assert_ok()
    name = data.draw(st.sampled_from(list(reference.state_dict())))
    port = edited(reference, lambda model: model.get_parameter(name).mul_(1 + noise(12, seed=7) / 20))
    path, kind = verdict(compare(reference, port, noise(*shape)))
    assert (path, kind) == (name.partition(".")[0], "other_values")


def test_a_port_of_plain_functions_is_judged_by_its_output():
    reference, x = randomized(nn.Sequential(nn.Linear(8, 8), nn.Tanh())), noise(4, 8)
    trace = wp.trace(reference, lambda model: model(x))
    params = {name: tensor.numpy() for name, tensor in reference[0].state_dict().items()}
    assert wp.compare(trace, wp.trace(params, lambda p: np.tanh(x.numpy() @ p["weight"].T + p["bias"])))
    wrong = wp.compare(trace, wp.trace(params, lambda p: np.tanh(x.numpy() @ p["weight"] + p["bias"])))
    assert verdict(wrong) == ("", None)
    assert "the model itself" in str(wrong)
    assert not wp.compare(trace, wp.trace(params, lambda p: p["bias"][:3]))


def test_a_model_that_is_one_layer():
    reference = randomized(nn.Linear(8, 8))
    port = edited(reference, lambda model: model.weight.copy_(model.weight.T.clone()))
    assert verdict(compare(reference, port, noise(8))) == ("", "transposed")


def test_a_trace_of_some_modules_only():
    reference = randomized(Encoder())
    port = EncoderPort(reference)
    whole = wp.trace(reference, lambda model: model(*text()))
    assert wp.compare(whole, wp.trace(port, lambda model: model(*text()), include="blocks.1*"))
    port.blocks[1].n2.eps = 1e-3
    partial = wp.trace(port, lambda model: model(*text()), include="blocks.1*")
    assert verdict(wp.compare(whole, partial)) == ("blocks.1.n2", "epsilon")


def test_a_scalar_result():
    reference = randomized(nn.Sequential(nn.Linear(8, 8), Lambda(torch.sum)))
    assert compare(reference, reference, noise(4, 8))
    assert verdict(compare(reference, nn.Sequential(reference[0], Lambda(torch.mean)), noise(4, 8))) == ("1", None)


@pytest.mark.parametrize("activation", ["gelu", "relu", None])
def test_an_activation_built_into_a_layer(activation):
    import keras

    reference, x = randomized(nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 4))), noise(5, 8)
    layers = [keras.layers.Dense(16, activation, name="up"), keras.layers.Dense(4, name="down")]
    port = keras.Sequential([keras.Input((8,)), *layers])
    port.set_weights([tensor.numpy().T for tensor in reference.state_dict().values()])
    comparison = wp.compare(wp.trace(reference, lambda m: m(x)), wp.trace(port, lambda m: m(x.numpy())))
    assert verdict(comparison) == {"gelu": None, "relu": ("up", "activation"), None: ("", "activation")}[activation]
