import copy
import dataclasses
import threading
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import weightport as wp
from tests.tracing.outline import call_at, outline, weight_names

X = torch.linspace(-2, 3, 12).reshape(3, 4)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.ReLU(inplace=True), nn.Sequential(nn.Linear(5, 2)))


def run(model):
    return model(X)


def test_calls_are_nested_and_own_their_weights():
    trace = wp.trace(mlp(), run)
    assert trace.framework == "torch"
    assert outline(trace) == [("", None), ("0", ""), ("1", ""), ("2", ""), ("2.0", "2")]
    assert weight_names(call_at(trace, "2.0")) == {"weight": "2.0.weight", "bias": "2.0.bias"}
    assert call_at(trace, "2").weights == {}
    assert (call_at(trace, "0").type, call_at(trace, "0").kind) == ("Linear", "linear")


def test_an_in_place_activation_does_not_change_the_recorded_output():
    model = mlp()
    trace = wp.trace(model, run)
    assert_array_equal(call_at(trace, "0").outputs[""], model[0](X).detach())
    assert call_at(trace, "1").inputs["input"].min() < 0


def test_equal_arrays_are_one_read_only_object():
    trace = wp.trace(mlp(), run)
    assert call_at(trace, "0").outputs[""] is call_at(trace, "1").inputs["input"]
    assert trace.outputs[""] is trace.calls[-1].outputs[""]
    assert not trace.outputs[""].flags.writeable


def test_the_weights_are_a_snapshot():
    model = mlp()
    expected = model[0].weight.detach().clone()
    trace = wp.trace(model, run)
    nn.init.zeros_(model[0].weight)
    assert_array_equal(trace.weights_of(call_at(trace, "0"))["weight"], expected)


def test_arrays_are_named_by_their_place_in_arguments_and_results():
    Pair = namedtuple("Pair", "cos sin")

    @dataclasses.dataclass
    class Result:
        logits: torch.Tensor
        extras: dict

    class Model(nn.Module):
        def forward(self, x, pair=None, mask=None, *, causal=False, **more):
            return Result(x, {"states": [None, x + 1], "note": "text"})

    loop = [X]
    loop.append(loop)
    (call,) = wp.trace(Model(), lambda model: model(X, more=loop, mask=X, pair=Pair(X, X), causal=True)).calls
    assert list(call.inputs) == ["x", "pair.cos", "pair.sin", "mask", "more.0"]
    assert list(call.outputs) == ["logits", "extras.states.1"]
    assert call.attributes["causal"] is True


def test_settings_have_common_names():
    model = nn.Sequential(nn.Conv1d(3, 6, 2, stride=2, groups=3), nn.LayerNorm(2, eps=1e-3), nn.Dropout(0.25))
    _, conv, norm, dropout = (call.attributes for call in wp.trace(model, run).calls)
    assert (conv["stride"], conv["groups"], norm["eps"]) == ((2,), 3, 1e-3)
    assert (dropout["rate"], dropout["training"]) == (0.25, True)


def test_a_shared_module_goes_by_its_first_name():
    linear = nn.Linear(4, 4)
    root, first, second = wp.trace(nn.Sequential(linear, linear), run).calls
    assert (first.path, second.path, root.weights) == ("0", "0", {})
    assert first.weights == second.weights != {}
    assert second.inputs["input"] is first.outputs[""]


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4)

    def encode(self, x):
        return self.encoder(x)

    def forward(self, x):
        return self.encode(x).tanh()

    def generate(self, x):
        return str(self(self(x)))


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda model: model(X), ["__call__", "encoder"]),
        (lambda model: model.forward(X), ["__call__", "encoder"]),
        (lambda model: model.eval().encode(X), ["encode", "encoder"]),
        (lambda model: model.encoder(X), ["encoder"]),
        (lambda model: model.generate(X), ["generate", "__call__", "encoder", "__call__", "encoder"]),
    ],
)
def test_any_method_can_start_the_run(run, expected):
    trace = wp.trace(Coder(), run)
    assert [call.path or call.method for call in trace.calls] == expected
    assert_array_equal(trace.calls[0].inputs[next(iter(trace.calls[0].inputs))], X)


def test_a_call_to_super_is_not_a_second_call():
    class Doubled(nn.Linear):
        def forward(self, x):
            return super().forward(2 * x)

    trace = wp.trace(nn.Sequential(Doubled(4, 4), nn.Linear(4, 4)), run)
    assert [call.path for call in trace.calls] == ["", "0", "1"]
    assert_array_equal(trace.calls[1].inputs["x"], X)


def test_the_users_hooks_count_as_part_of_the_module():
    model = mlp()
    model[0].register_forward_hook(lambda module, args, output: output * 0 + 7)
    assert (call_at(wp.trace(model, run), "0").outputs[""] == 7).all()


def test_fused_transformer_paths_are_taken_apart():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1).eval()
    padding = torch.tensor([[False, False, True]])
    trace = wp.trace(model, torch.no_grad()(lambda model: model(X[None], src_key_padding_mask=padding)))
    attention = call_at(trace, "layers.0.self_attn")
    assert set(attention.weights) == {"in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias"}
    assert attention.attributes["heads"] == 2
    assert call_at(trace, "layers.0.linear1").outputs[""].shape == (1, 3, 8)
    assert torch.backends.mha.get_fastpath_enabled()


def test_warm_compiled_code_is_traced():
    model = mlp()
    compiled = torch.compile(model, backend="eager")
    compiled(X)
    assert len(wp.trace(model, lambda _: compiled(X)).calls) == 5
    trace = wp.trace(compiled, run)
    assert {weight.name for call in trace.calls for weight in call.weights.values()} == set(trace.weights)
    assert [call.kind for call in trace.calls if call.weights] == ["linear", "linear"]


def test_mapped_axes_come_first():
    model = mlp()
    batch = torch.randn(3, 4, 2)
    trace = wp.trace(model, lambda model: torch.vmap(torch.vmap(model, in_dims=1))(batch))
    assert_allclose(call_at(trace, "0").outputs[""], model[0](batch.transpose(1, 2)).detach(), atol=1e-6)


def test_bfloat16_is_kept():
    model = mlp().bfloat16()
    trace = wp.trace(model, torch.inference_mode()(lambda model: model(X.bfloat16())))
    assert trace.outputs[""].dtype == trace.weights["0.weight"].dtype == ml_dtypes.bfloat16
    assert_array_equal(trace.outputs[""].astype(np.float32), model(X.bfloat16()).float().detach())


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.seen, self.cache, self.total = 0, [], torch.zeros(())

    def forward(self, x):
        self.seen += 1
        self.cache.append(x)
        self.total += 1
        self.net.register_forward_hook(lambda *_: None)
        return self.net(x)


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    def unruly(model):
        model(X).sum().backward()
        np.random.rand()
        model.eval().half()
        if fails:
            raise KeyError("mine")

    model = Caching()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    classes = [dict(vars(cls)) for cls in (Caching, nn.Linear, nn.Module)]
    np.random.seed(1)
    if fails:
        with pytest.raises(KeyError, match="mine"):
            wp.trace(model, unruly)
    else:
        assert_array_equal(wp.trace(model, unruly).weights["net.1.running_mean"], 0)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.seen, model.cache, model.net[1].training, model.net[0].weight.grad) == (0, [], True, None)
    assert (model.total, model.net._forward_hooks) == (0, {})
    assert torch.equal(torch.get_rng_state(), state)
    assert np.random.rand() == np.random.RandomState(1).rand()
    assert [dict(vars(cls)) for cls in (Caching, nn.Linear, nn.Module)] == classes


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_one_call_and_keeps_its_statistics():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(4)))
    (call,) = wp.trace(model, run).calls
    assert "0.running_mean" in call.weights
    assert_array_equal(model.state_dict()["0.running_mean"], 0)


def test_a_parametrized_weight_belongs_to_its_layer():
    (call,) = wp.trace(nn.utils.parametrizations.weight_norm(nn.Linear(4, 2)), run).calls
    assert set(call.weights) == {"bias", "parametrizations.weight.original0", "parametrizations.weight.original1"}


def test_a_call_whose_error_is_caught_leaves_no_record():
    class Retrying(nn.Sequential):
        def forward(self, x):
            try:
                return self[0](x)
            except RuntimeError:
                return self[1](x)

    assert outline(wp.trace(Retrying(nn.Linear(9, 1), nn.Linear(4, 1)), run)) == [("", None), ("1", "")]


def test_a_method_kept_from_a_run_records_no_more():
    kept = []
    wp.trace(mlp(), lambda model: kept.append(model.forward) or model(X), limit=2)
    assert kept[0](X).shape == (3, 2)


def test_other_threads_are_not_recorded():
    def run_twice(model):
        thread = threading.Thread(target=run, args=(model,))
        thread.start()
        thread.join()
        return run(model)

    assert len(wp.trace(mlp(), run_twice).calls) == 5


def test_a_run_of_another_model_is_refused():
    other = mlp()
    with pytest.raises(wp.WeightportError, match=r"called no module of the Sequential.*must use its argument"):
        wp.trace(mlp(), lambda _: other(X))


def test_run_must_be_a_function():
    with pytest.raises(wp.WeightportError, match=r"must be a function.*not Tensor"):
        wp.trace(mlp(), X)


def test_the_outputs_are_what_the_run_returned_or_else_the_models():
    model = mlp()
    expected = model(X).detach().numpy()
    assert_array_equal(wp.trace(model, lambda model: {"y": model(X).detach().numpy()[0]}).outputs["y"], expected[0])
    assert wp.trace(model, lambda model: model(X).sum().item()).outputs[""] == pytest.approx(expected.sum())
    assert_array_equal(wp.trace(model, lambda model: model(X) is None).outputs[""], expected)


def test_include_keeps_the_matching_modules_and_their_weights():
    trace = wp.trace(mlp(), run, include="2")
    assert outline(trace) == [("", None), ("2", "")]
    assert weight_names(trace.calls[1]) == {"0.weight": "2.0.weight", "0.bias": "2.0.bias"}
    assert set(trace.weights) == {"2.0.weight", "2.0.bias"}
    assert outline(wp.trace(mlp(), run, include=["1", "*.0"])) == [("", None), ("1", ""), ("2.0", "")]
    with pytest.raises(wp.WeightportError, match=r"include='blocks\.\*' matches no module"):
        wp.trace(mlp(), run, include="blocks.*")


def test_weights_can_be_left_out():
    trace = wp.trace(mlp(), run, weights=False)
    assert len(trace.weights) == 0
    assert set(trace.calls[1].weights) == {"weight", "bias"}
    assert trace.weights_of(trace.calls[1]) == {}
