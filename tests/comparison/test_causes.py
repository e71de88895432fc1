"""Each mistake is found at its module, with its cause, and no cause is made up."""

import mlx.core as mx
import mlx.nn
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import weightport as wp
from tests.comparison.models import (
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


def setting(path, name, value):
    return lambda model: setattr(model.get_submodule(path), name, value)


def changing(name, change):
    return lambda model: model.state_dict()[name].copy_(change(model.state_dict()[name].clone()))


def swapping(first, second):
    def swap(model):
        a, b = (model.state_dict()[name] for name in (first, second))
        saved = a.clone()
        a.copy_(b)
        b.copy_(saved)

    return swap


def swap_layers(model):
    model.blocks[1], model.blocks[2] = model.blocks[2], model.blocks[1]


# In bfloat16 these are under the rounding, or change nothing.
SUBTLE = {
    "tanh GELU": (setting("blocks.2", "approximate", "tanh"), "blocks.2", "activation"),
    "rounded weight": (changing("blocks.1.up.weight", lambda w: w.half()), "blocks.1.up", "precision"),
    "one weight off": (changing("out.weight", lambda w: w + 1e-3 * noise(3, 16)), "out", "other_values"),
}
IN_TRANSFORMERS = {
    "transposed": (changing("blocks.1.attn.v.weight", lambda w: w.T), "blocks.1.attn.v", "transposed"),
    "transposed output": (changing("blocks.2.attn.o.weight", lambda w: w.T), "blocks.2.attn.o", "transposed"),
    "reshaped": (changing("blocks.0.up.weight", lambda w: w.T.reshape(w.shape)), "blocks.0.up", "reshaped"),
    "reshaped table": (changing("tokens.weight", lambda w: w.T.reshape(w.shape)), "tokens", "reshaped"),
    "q and k": (
        lambda model: [
            swapping(f"blocks.1.attn.q.{leaf}", f"blocks.1.attn.k.{leaf}")(model) for leaf in ("weight", "bias")
        ],
        "blocks.1.attn",
        "swapped",
    ),
    "q and k but not their biases": (
        swapping("blocks.1.attn.q.weight", "blocks.1.attn.k.weight"),
        "blocks.1.attn.q",
        "swapped",
    ),
    "v and o": (swapping("blocks.0.attn.v.weight", "blocks.0.attn.o.weight"), "blocks.0.attn.v", "swapped"),
    "gain and bias": (swapping("blocks.1.n2.weight", "blocks.1.n2.bias"), "blocks.1.n2", "swapped"),
    "layers": (swap_layers, "blocks.1.n1", "swapped"),
    "gain not loaded": (changing("blocks.2.n1.weight", torch.ones_like), "blocks.2.n1", "never_loaded"),
    "bias not loaded": (changing("blocks.2.down.bias", torch.zeros_like), "blocks.2.down", "never_loaded"),
    "matrix not loaded": (
        changing("blocks.0.attn.k.weight", lambda w: noise(16, 16) / 4),
        "blocks.0.attn.k",
        "never_loaded",
    ),
    "gain plus one": (changing("blocks.1.n1.weight", lambda w: w + 1), "blocks.1.n1", "gain_offset"),
    "epsilon": (setting("blocks.1.n2", "eps", 1e-3), "blocks.1.n2", "epsilon"),
    "no scale": (setting("blocks.2.attn", "scale", 1.0), "blocks.2.attn", "attention_scale"),
    "no mask": (setting("blocks.1.attn", "masks", False), "blocks.1.attn", "attention_mask"),
    "mask not passed on": (setting("blocks.1", "passes_mask", False), "blocks.1", "attention_mask"),
    "heads": (setting("blocks.0.attn", "heads", 2), "blocks.0.attn", "heads"),
    "no residual": (setting("blocks.1", "residual", 0), "blocks.1", "missing_term"),
    "no bias": (setting("blocks.1.up", "bias", None), "blocks.1.up", "missing_bias"),
    "scaled embedding": (changing("tokens.weight", lambda w: 4 * w), "tokens", "scale"),
    "NaN": (changing("blocks.1.up.bias", lambda b: b.index_fill(0, torch.tensor(3), torch.nan)), "blocks.1.up", None),
}
IN_RAW_MATRICES = {
    "no scale": (setting("blocks.1.attn", "scale", 1.0), "attention_scale"),
    "no mask": (setting("blocks.1.attn", "masks", False), "attention_mask"),
    "k transposed": (changing("blocks.1.attn.wk", lambda w: w.T), "transposed"),
    "o transposed": (changing("blocks.1.attn.wo", lambda w: w.T), "transposed"),
    "not loaded": (changing("blocks.1.attn.wv", lambda w: noise(16, 16) / 4), "never_loaded"),
    "other layer's": (swapping("blocks.1.attn.wq", "blocks.2.attn.wq"), "swapped"),
}
IN_CONVNETS = {
    "kernel transposed": (changing("0.weight", lambda w: w.transpose(2, 3)), "0", "transposed"),
    "kernel reshaped": (changing("0.weight", lambda w: w.permute(2, 3, 1, 0).reshape(w.shape)), "0", "reshaped"),
    "depthwise flipped": (changing("4.weight", lambda w: w.flip(2, 3)), "4", "flipped"),
    "transposed conv flipped": (changing("7.weight", lambda w: w.flip(2, 3)), "7", "flipped"),
    "reflection": (setting("4", "padding_mode", "reflect"), "4", "padding"),
    "statistics": (swapping("1.running_mean", "1.running_var"), "1", "swapped_statistics"),
    "variance not loaded": (changing("1.running_var", torch.ones_like), "1", "never_loaded"),
    "training": (lambda model: model.train(), "1", "training_mode"),
    "epsilon": (setting("1", "eps", 1e-3), "1", "epsilon"),
    "groups": (setting("5", "num_groups", 4), "5", "normalization"),
    "activation": (setting("", "6", nn.ReLU()), "6", "activation"),
    "no activation": (setting("", "2", nn.Identity()), "2", "activation"),
    "pool padded after": (setting("", "3", nn.MaxPool2d(3, 2, ceil_mode=True)), "3", "padding"),
    "pool leaves padding out": (setting("8", "count_include_pad", False), "8", "padding"),
    "flattened channels last": (setting("", "9", Lambda(lambda x: x.permute(0, 2, 3, 1).flatten(1))), "9", "order"),
    "dropout": (setting("", "6", nn.Sequential(nn.SiLU(), nn.Dropout(0.25))), "6.1", "dropout"),
}
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@DTYPES
@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_in_a_transformer(name, dtype):
    edit, *expected = IN_TRANSFORMERS[name]
    reference = randomized(Encoder())
    port = edited(EncoderPort(reference), edit).to(dtype)
    assert verdict(compare(reference, port, *text())) == tuple(expected)


@pytest.mark.parametrize("name", SUBTLE)
def test_subtle_mistakes(name):
    edit, *expected = SUBTLE[name]
    reference = randomized(Encoder())
    assert verdict(compare(reference, edited(EncoderPort(reference), edit), *text())) == tuple(expected)


@pytest.mark.parametrize("name", ["transposed", "no scale", "no mask", "gain not loaded"])
def test_against_a_reference_with_time_first(name):
    edit, *expected = IN_TRANSFORMERS[name]
    reference = randomized(Encoder(batch_first=False))
    assert verdict(compare(reference, edited(EncoderPort(reference), edit), *text())) == tuple(expected)


@DTYPES
@pytest.mark.parametrize("name", IN_RAW_MATRICES)
def test_in_a_module_of_bare_matrices(name, dtype):
    edit, kind = IN_RAW_MATRICES[name]
    reference = randomized(Encoder())
    port = edited(EncoderPort(reference, RawAttention), edit).to(dtype)
    assert verdict(compare(reference, port, *text())) == ("blocks.1.attn", kind)


@DTYPES
@pytest.mark.parametrize("name", IN_CONVNETS)
def test_in_a_convnet(name, dtype):
    edit, *expected = IN_CONVNETS[name]
    assert verdict(compare(convnet(), edited(convnet(), edit).to(dtype), noise(2, 3, 16, 16))) == tuple(expected)


@pytest.mark.parametrize("name", ["transposed", "layers", "no mask", "epsilon", "no residual"])
def test_the_module_is_found_without_weights(name):
    edit, path, kind = IN_TRANSFORMERS[name]
    reference = randomized(Encoder())
    found, cause = verdict(compare(reference, edited(EncoderPort(reference), edit), *text(), weights=False))
    assert found in (path, path.rpartition(".")[0])
    assert cause in (kind, None)


def test_padding_that_changes_the_shape():
    reference = randomized(nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)))
    comparison = compare(reference, edited(reference, setting("0", "padding", (0, 0))), noise(1, 3, 9, 9))
    assert verdict(comparison) == ("0", "padding")
    assert "port pads by (0, 0), (0, 0); the reference pads by (1, 1), (1, 1)" in comparison.first.cause


def test_dropout_left_on_in_the_reference():
    port = randomized(nn.Sequential(nn.Linear(16, 32), nn.Dropout(0.2), nn.Linear(32, 4)))
    cause = compare(edited(port, lambda model: model.train()), port, noise(5, 16)).first.cause
    assert cause == "Dropout is on in the reference, at a rate of 0.2. Put the reference in evaluation mode."


def test_a_result_rounded_on_the_way():
    reference = randomized(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)))
    port = edited(reference, setting("", "1", Lambda(lambda x: x.tanh().bfloat16().float())))
    assert verdict(compare(reference, port, noise(5, 16))) == ("1", "precision")


def test_an_unknown_mistake_gets_no_cause():
    reference = randomized(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)))
    comparison = compare(reference, edited(reference, setting("", "1", Lambda(torch.sin))), noise(5, 16))
    assert verdict(comparison) == ("1", None)
    assert comparison.first.fault == "code"


@pytest.mark.parametrize("reference_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("theirs", ["none", "tanh"])
@pytest.mark.parametrize("ours", ["none", "tanh"])
def test_gelus_are_told_apart_in_bfloat16(ours, theirs, reference_dtype):
    reference, x = randomized(nn.Sequential(nn.Linear(8, 64), nn.GELU(theirs))).to(reference_dtype), noise(32, 8)
    port = mlx.nn.Sequential(mlx.nn.Linear(8, 64), mlx.nn.GELU(ours))
    port.layers[0].update({name: mx.array(value.float().numpy()) for name, value in reference[0].state_dict().items()})
    port.set_dtype(mx.bfloat16)
    expected = wp.trace(reference, lambda model: model(x.to(reference_dtype)))
    found = wp.trace(port, lambda model: model(mx.array(x.numpy(), mx.bfloat16)))
    assert verdict(wp.compare(expected, found)) == (None if ours == theirs else ("layers.1", "activation"))


@pytest.mark.parametrize(
    ("code", "kind"),
    [(lambda layer, x: F.leaky_relu(x + layer(x)), "activation"), (lambda layer, x: layer(x).relu(), "missing_term")],
)
def test_faults_around_an_activated_sum(code, kind):
    layer, last = randomized(nn.Linear(8, 8)), Lambda(torch.sin)
    reference = nn.Sequential(Wrapped(layer, lambda layer, x: (x + layer(x)).relu()), last)
    assert verdict(compare(reference, nn.Sequential(Wrapped(layer, code), last), noise(9, 8))) == ("0", kind)


def test_an_activation_whose_result_is_transposed():
    layer, last = randomized(nn.Conv1d(4, 6, 1)), randomized(nn.Linear(6, 3))
    reference, port = (
        nn.Sequential(Wrapped(layer, lambda layer, x, f=function: f(layer(x)).mT), last)
        for function in (F.gelu, F.silu)
    )
    assert verdict(compare(reference, port, noise(2, 4, 9))) == ("0", "activation")


def test_the_weights_of_a_layer_that_the_reference_never_calls():
    layer = randomized(nn.Conv1d(4, 4, 3, groups=4))
    reference = Wrapped(layer, lambda layer, x: F.conv1d(x, layer.weight, layer.bias, groups=4).tanh())
    port = Wrapped(layer, lambda layer, x: layer(x).tanh())
    faults = {
        "flipped": changing("inner.weight", lambda w: w.flip(-1)),
        "never_loaded": changing("inner.bias", torch.zeros_like),
    }
    assert compare(reference, port, noise(2, 4, 9))
    for kind, fault in faults.items():
        assert verdict(compare(reference, edited(port, fault), noise(2, 4, 9))) == ("inner", kind)
