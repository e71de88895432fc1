import json

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.testing import assert_array_equal
from safetensors import safe_open
from safetensors.numpy import save_file

import weightport as wp
from tests.tracing.outline import outline, weight_names
from weightport.tracing import Call, Weight

X = np.arange(6, dtype=np.float32).reshape(2, 3)

names = st.text(max_size=6)
dtypes = st.sampled_from([np.float32, np.int64, np.bool_, ml_dtypes.bfloat16])
shapes = npst.array_shapes(min_dims=0, min_side=0, max_side=3)
arrays = st.builds(lambda a, dtype: a.astype(dtype), npst.arrays(np.int8, shapes), dtypes)
groups = st.dictionaries(names, arrays, max_size=3)
settings = st.dictionaries(
    st.sampled_from(["eps", "padding"]), st.sampled_from([1e-5, 2, True, "same", ((0, 1), (1, 0))])
)


@st.composite
def traces(draw):
    weights = draw(groups) | {"stack": X}
    calls = []
    for index in range(draw(st.integers(0, 4))):
        parent = draw(st.sampled_from([None, *range(index)]))
        owned = draw(st.sampled_from([{}, {"w": Weight("stack")}, {"w": Weight("stack", (None, 2))}]))
        described = (draw(names), parent, draw(names), draw(st.none() | names), draw(names), draw(settings))
        calls.append(Call(index, *described, draw(groups), draw(groups), owned))
    return wp.Trace(draw(names), tuple(calls), {"": draw(arrays)}, weights)


def contents(named):
    return [(name, array.dtype, array.shape, np.asarray(array).tobytes()) for name, array in named.items()]


def described(call):
    return vars(call) | {"inputs": contents(call.inputs), "outputs": contents(call.outputs)}


@given(traces())
def test_a_saved_trace_comes_back_the_same(tmp_path, trace):
    trace.save(tmp_path / "run.trace")
    opened = wp.Trace.open(tmp_path / "run.trace")
    assert opened.framework == trace.framework
    assert list(map(described, opened.calls)) == list(map(described, trace.calls))
    assert contents(opened.outputs) == contents(trace.outputs)
    assert contents(opened.weights) == contents(trace.weights)


def test_the_safetensors_library_reads_a_trace_with_each_array_once(tmp_path):
    wp.Trace("torch", (Call(0, "", inputs={"x": X}, outputs={"": X}),), {"": X}, {"w": X.T}).save(tmp_path / "t.trace")
    with safe_open(tmp_path / "t.trace", "numpy") as file:
        header = json.loads(file.metadata()["weightport.trace"])
        assert (header["version"], len(file.keys())) == (1, 2)
        assert_array_equal(file.get_tensor(header["calls"][0]["inputs"]["x"]), X)
        assert_array_equal(file.get_tensor("weights.w"), X.T)


def write(path, header):
    tensors = {"x": X, "same": X.copy(), "y": X + 1, "weights.gain": X[0], "weights.net.a.w": X, "weights.net.b.w": X}
    save_file(tensors, path, metadata={"weightport.trace": header if isinstance(header, str) else json.dumps(header)})
    return path


def test_another_program_need_write_only_paths_and_arrays(tmp_path):
    calls = [
        {"path": "", "inputs": {"x": "x"}, "outputs": {"": "y"}},
        {"path": "net.a", "parent": 0, "inputs": {"x": "same"}, "attributes": {"stride": [1, 2]}},
        {"path": "stack", "parent": 0, "weights": {"w": {"name": "net.b.w", "index": [1]}}},
    ]
    trace = wp.Trace.open(write(tmp_path / "port.bin", {"version": 1, "calls": calls}))
    assert (trace.framework, outline(trace)) == ("unknown", [("", None), ("net.a", ""), ("stack", "")])
    assert weight_names(trace.calls[0])["gain"] == "gain"
    assert weight_names(trace.calls[1]) == {"w": "net.a.w"}
    assert trace.calls[1].attributes == {"stride": (1, 2)}
    assert trace.calls[1].inputs["x"] is trace.calls[0].inputs["x"]
    assert_array_equal(trace.weights_of(trace.calls[2])["w"], X[1])
    assert_array_equal(trace.outputs[""], X + 1)


def one_call(**fields):
    return {"version": 1, "calls": [{"path": "a", **fields}]}


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"version": 2, "steps": []}, "version 2, and this weightport reads version 1"),
        ({"calls": []}, "missing required field `version`"),
        ("{", "malformed trace"),
        ('{"version": 1, "calls": [{"path": "", "attributes": {"a": ' + "[" * 100_000, "malformed trace"),
        (one_call(input={}), "unknown field `input`"),
        (one_call(parent=0), "has the parent 0, which is not before it"),
        (one_call(outputs={"": "z"}), "absent tensor 'z'"),
        (one_call(weights={"w": {"name": "b"}}), "absent tensor 'weights.b'"),
        (one_call(weights={"w": {"name": "gain", "index": [3]}}), r"'gain\[3\]', outside \[3\]"),
        (one_call(weights={"w": {"name": "gain", "index": [0, 0]}}), "outside"),
    ],
    ids=range(10),
)
def test_a_malformed_trace_is_refused(tmp_path, header, message):
    with pytest.raises(wp.FormatError, match=rf"bad\.trace.*{message}"):
        wp.Trace.open(write(tmp_path / "bad.trace", header))


def test_a_checkpoint_is_not_a_trace(tmp_path):
    save_file({"w": X}, tmp_path / "model.safetensors")
    with pytest.raises(wp.FormatError, match=r"model\.safetensors is not a trace"):
        wp.Trace.open(tmp_path / "model.safetensors")
