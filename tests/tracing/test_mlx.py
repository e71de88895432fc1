import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
from mlx import nn
from numpy.testing import assert_allclose, assert_array_equal

import weightport as wp
from tests.tracing.outline import call_at, outline, weight_names

X = mx.linspace(-2, 3, 12).reshape(3, 4)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.blocks = [nn.Linear(4, 4), nn.Dropout(0.1)]
        self.eval()

    def __call__(self, x):
        x = self.blocks[0](x)
        x += 1
        return {"logits": self.embed.as_linear(self.blocks[1](x))}


OUTLINE = [("", None), ("blocks.0", ""), ("blocks.1", ""), ("embed", "")]


def test_calls_methods_and_weights():
    model = Model()
    trace = wp.trace(model, lambda model: model(X))
    assert (trace.framework, outline(trace)) == ("mlx", OUTLINE)
    assert_array_equal(call_at(trace, "blocks.0").outputs[""], model.blocks[0](X))
    assert_array_equal(trace.outputs["logits"], model(X)["logits"])
    assert call_at(trace, "embed").method == "as_linear"
    assert weight_names(call_at(trace, "embed")) == {"weight": "embed.weight"}
    assert call_at(trace, "blocks.1").attributes == {"training": False, "p": 0.1, "rate": 0.1}


def test_an_input_updated_in_place_is_recorded_as_it_came():
    class Bump(nn.Module):
        def __call__(self, x):
            x += 1
            return x

    (call,) = wp.trace(Bump(), lambda model: model(mx.array(X))).calls
    assert_array_equal(call.inputs["x"], X)


def test_a_warm_compiled_function_is_traced_and_compiles_again_afterwards():
    model, runs = Model(), []

    @mx.compile
    def compiled(x):
        runs.append(None)
        return model(x)

    compiled(X)
    assert outline(wp.trace(model, lambda _: compiled(X))) == OUTLINE
    compiled(X)
    assert len(runs) == 2


def test_compilation_that_was_off_stays_off():
    runs = []
    compiled = mx.compile(lambda x: runs.append(None) or x)
    mx.disable_compile()
    try:
        wp.trace(Model(), lambda model: model(X))
        compiled(X), compiled(X)
    finally:
        mx.enable_compile()
    assert len(runs) == 2


def test_mapped_axes_come_first():
    model, batch = Model(), mx.random.normal((3, 4, 2))
    trace = wp.trace(model, lambda model: mx.vmap(mx.vmap(model, in_axes=1))(batch))
    assert outline(trace) == OUTLINE
    assert_array_equal(trace.calls[0].inputs["x"], batch.swapaxes(1, 2))
    assert_allclose(call_at(trace, "blocks.0").outputs[""], model.blocks[0](batch.swapaxes(1, 2)), atol=1e-6)
    assert_allclose(trace.outputs["logits"], model(batch.swapaxes(1, 2))["logits"], atol=1e-5)


def test_a_limit_waits_for_the_end_of_vmap():
    trace = wp.trace(Model(), lambda model: mx.vmap(model)(X), limit=1)
    assert outline(trace) == OUTLINE
    assert_array_equal(trace.calls[0].inputs["x"], X)


def test_a_run_under_grad():
    trace = wp.trace(Model(), lambda model: nn.value_and_grad(model, lambda: model(X)["logits"].sum())()[0])
    assert outline(trace) == OUTLINE


def test_bfloat16_is_kept():
    model = Model()
    model.set_dtype(mx.bfloat16)
    assert wp.trace(model, lambda model: model(X.astype(mx.bfloat16))).outputs["logits"].dtype == ml_dtypes.bfloat16


def test_the_model_is_left_as_it_was():
    class Counting(nn.Sequential):
        def __call__(self, x):
            self._steps += 1
            return super().__call__(x)

    model = Counting(nn.BatchNorm(4), nn.Dropout())
    model._steps = mx.array(0)
    mx.random.seed(3)
    mx.random.normal()
    trace = wp.trace(model, lambda model: (model(X), model.eval()))
    assert_array_equal(model.layers[0].running_mean, np.zeros(4))
    assert (model._steps.item(), model.layers[1].training) == (0, True)
    assert_array_equal(trace.outputs["0"], model(X))


def test_a_run_of_another_model_is_refused():
    other = Model()
    with pytest.raises(wp.WeightportError, match="called no module"):
        wp.trace(Model(), lambda _: other(X))
