import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import weightport as wp
from benchmarks.ports import build, to_numpy
from tests.tracing.outline import outline


@pytest.fixture(scope="module", params=["whisper", "llama", "gpt2"])
def port(request):
    case = build(request.param, size="tiny")
    model = case.loaded()
    return case, model, wp.trace(model, case.run)


def test_tracing_changes_no_result_and_finds_an_owner_for_every_weight(port):
    case, model, trace = port
    assert trace.framework == case.framework
    assert_allclose(trace.outputs[""], to_numpy(case.run(model)), atol=1e-4)
    assert {weight.name for call in trace.calls for weight in call.weights.values()} == set(trace.weights)


@pytest.mark.parametrize("limit", [1, 9])
def test_a_limit_gives_the_beginning_of_the_whole_trace(port, limit):
    case, model, whole = port
    part = wp.trace(model, case.run, weights=False, limit=limit)
    assert limit <= len(part.calls) <= limit + 2
    assert outline(part) == outline(whole)[: len(part.calls)]
    assert part.outputs == {}
    for early, late in zip(part.calls, whole.calls, strict=False):
        np.testing.assert_equal(early.inputs, late.inputs)
        if early.outputs:
            np.testing.assert_equal(early.outputs, late.outputs)


@pytest.mark.parametrize("model", ["model.safetensors", {}, None])
def test_what_holds_no_weights_is_refused(model):
    with pytest.raises(wp.WeightportError, match="holds no weights"):
        wp.trace(model, lambda model: np.ones(1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"include": 5}, "`include` must be an fnmatch pattern"),
        ({"limit": "3"}, "`limit` must be a whole number"),
        ({"weights": "no"}, "`weights` must be True or False"),
        ({"run": lambda: None}, "`run` must take the model"),
    ],
)
def test_wrongly_typed_arguments_are_refused(options, message):
    with pytest.raises(wp.TraceError, match=message):
        wp.trace(torch.nn.Linear(2, 2), **{"run": lambda model: model(torch.ones(2))} | options)


def test_an_abstract_model_is_refused():
    with pytest.raises(wp.WeightportError, match=r"shapes but no values(.|\n)*weight"):
        wp.trace(torch.nn.Linear(2, 2, device="meta"), lambda model: model(torch.ones(2)))
