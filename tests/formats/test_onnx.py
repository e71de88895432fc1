import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import weightport as wp
from tests.formats.arrays import assert_same, distinct

NUMERIC = [code for code in range(1, 29) if code != TensorProto.STRING]


def write(path, initializers, sparse=(), nodes=(), **options):
    graph = helper.make_graph(nodes, "graph", [], [], initializers, sparse_initializer=sparse)
    model = helper.make_model(graph, producer_name="test")
    helper.set_model_props(model, {"run": "b"})
    onnx.save(model, str(path), **options)


def external(location, **place):
    tensor = TensorProto(name="w", dims=[2], data_type=TensorProto.UINT8, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **place}.items():
        tensor.external_data.add(key=key, value=str(value))
    return tensor


@pytest.mark.parametrize("storage", ["raw", "typed", "external"])
def test_every_data_type(tmp_path, storage):
    protos = []
    for code in NUMERIC:
        for shape in [(3, 5), (), (0, 2)]:
            array = np.asarray(abs(distinct(*shape)) / 20).astype(helper.tensor_dtype_to_np_dtype(code))
            protos.append(helper.make_tensor(f"{code}{shape}", code, shape, array, raw=storage != "typed"))
    expected = {proto.name: numpy_helper.to_array(proto) for proto in protos}
    write(tmp_path / "a", protos, save_as_external_data=storage == "external", size_threshold=0)
    with wp.open(tmp_path / "a") as checkpoint:
        assert_same(checkpoint.arrays(), expected)
        assert checkpoint.metadata == {"producer_name": "test", "run": "b"}


def constant(name, array):
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def test_subgraphs_may_reuse_a_name(tmp_path):
    arrays = {"then_branch": distinct(2, 3), "else_branch": distinct(3000)}
    branches = {key: helper.make_graph([], key, [], [], [numpy_helper.from_array(arrays[key], "w")]) for key in arrays}
    write(tmp_path / "a", [], nodes=[helper.make_node("If", ["flag"], ["y"], **branches)])
    wanted = {f"y.{key}.w": arrays[key] for key in sorted(arrays)}
    assert_same(wp.open(tmp_path / "a", from_nodes=True).arrays(), wanted)
    assert (len(plain := wp.open(tmp_path / "a")), list(plain.extras)) == (0, list(wanted))


def test_constants_are_the_weights_where_no_initializer_is(tmp_path):
    nodes = [constant("conv.w", distinct(2, 3)), constant("axes", np.arange(2))]
    write(tmp_path / "a", [], nodes=nodes)
    assert_same(wp.open(tmp_path / "a", from_nodes=True).arrays(), {"conv.w": distinct(2, 3)})
    write(tmp_path / "b", [numpy_helper.from_array(distinct(2), "w")], nodes=nodes)
    assert list(wp.open(tmp_path / "b", from_nodes=True)) == ["w"]


def test_negative_varints_and_strings(tmp_path):
    numbers = helper.make_tensor("n", TensorProto.INT64, [2], [-1, 2**40])
    write(tmp_path / "a", [numbers, helper.make_tensor("s", TensorProto.STRING, [1], [b"x"])])
    checkpoint = wp.open(tmp_path / "a")
    assert (checkpoint["n"].numpy().tolist(), list(checkpoint.extras)) == ([-1, 2**40], ["s"])


@pytest.mark.parametrize("is_absolute", [False, True])
def test_external_data_stays_inside_the_folder(tmp_path, is_absolute):
    (tmp_path / "outside").write_bytes(b"12")
    (tmp_path / "model").mkdir()
    write(tmp_path / "model" / "a", [external(tmp_path / "outside" if is_absolute else "../outside")])
    with pytest.raises(wp.WeightportError, match="leads out of the folder"):
        wp.open(tmp_path / "model" / "a")


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([external("data", offset=1, length=2)], "truncated: tensor 'w'"),
        ([external("data", offset="x")], "place of tensor 'w'"),
        ([TensorProto(name="w", dims=[3], data_type=TensorProto.FLOAT, float_data=[1])], "but has 4 bytes"),
        ([TensorProto(name="w", dims=[3], data_type=TensorProto.INT64, int64_data=[1])], "'w' cannot be decoded"),
        ([TensorProto(name="w", data_type=99)], "unknown data type 99"),
        ([numpy_helper.from_array(distinct(1), "w")] * 2, "two initializers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_initializers_are_refused(tmp_path, tensors, message):
    (tmp_path / "data").write_bytes(b"12")
    write(tmp_path / "a", tensors)
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(tmp_path / "a").arrays()


def test_sparse_tensors_are_refused_by_name(tmp_path):
    values, indices = numpy_helper.from_array(distinct(1), "w"), numpy_helper.from_array(np.array([0]))
    write(tmp_path / "a", [], [helper.make_sparse_tensor(values, indices, [4])])
    with pytest.raises(wp.WeightportError, match="sparse"):
        wp.open(tmp_path / "a")


def test_initializers_that_are_described_alike_keep_their_own_bytes(tmp_path):
    arrays = {f"w{seed}": distinct(*shape, seed=seed) for seed, shape in enumerate([(2, 3), (3, 2), (2, 3)] * 400)}
    protos = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    for proto in protos[::7]:
        proto.doc_string = "follows the bytes"
    write(tmp_path / "a", protos)
    assert_same(wp.open(tmp_path / "a").arrays(), arrays)
