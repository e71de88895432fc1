import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import weightport as wp

A, B = np.arange(6.0).reshape(2, 3), np.arange(4, dtype=np.int8)

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3) | st.binary()
keys = st.text("ab.0/", max_size=3) | st.integers(-1, 2)
any_tree = st.recursive(
    scalars | st.just(A) | st.just(B),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=10,
)


@given(
    tree=any_tree.filter(lambda tree: isinstance(tree, dict | list | tuple | np.ndarray)),
    shards=st.sampled_from([None, 10]),
)
def test_any_tree_comes_back_from_safetensors_as_it_was(tmp_path_factory, tree, shards):
    path = tmp_path_factory.mktemp("tree") / "t.safetensors"
    try:
        wp.save(tree, path, max_shard_size=shards)
    except wp.FormatError as error:
        assume("both have the name" not in str(error))
        raise
    assert repr(_sorted(wp.open(path).tree())) == repr(_sorted(tree))


def _sorted(tree):
    if isinstance(tree, dict):
        return {key: _sorted(tree[key]) for key in sorted(tree, key=repr)}
    return type(tree)(map(_sorted, tree)) if isinstance(tree, list | tuple) else tree


def test_two_paths_with_one_name_are_an_error():
    with pytest.raises(wp.FormatError, match=r"\['a.b'\] and \['a', 'b'\] both have the name 'a.b'"):
        wp.open({"a.b": A, "a": {"b": B}})


def test_a_tree_that_holds_itself_is_refused():
    tree = {"a": A}
    tree["self"] = tree
    with pytest.raises(wp.FormatError, match="nesting"):
        wp.open(tree)


def test_a_flat_file_nests_by_its_dots(tmp_path):
    from safetensors.numpy import save_file

    save_file({"a.b.c": A, "a.d": A, "a.d.scale": B}, tmp_path / "f")
    tree = wp.open(tmp_path / "f").tree()
    assert (set(tree["a"]), tree["a"]["b"]["c"].tolist()) == ({"b", "d", "d.scale"}, A.tolist())


def test_extras_answer_to_whole_and_dotted_names():
    extras = wp.open({"w": A, "run": {"w": B, "step": 3}, "config": {"lr": 0.1, "betas": [1, 2]}}).extras
    assert extras == {"run.step": 3, "config": {"lr": 0.1, "betas": [1, 2]}}
    assert (extras["config.betas.1"], "config.lr" in extras, extras.get("config.no")) == (2, True, None)


def test_subtree_cuts_at_segments_even_inside_a_key():
    checkpoint = wp.open({"state": {"model.a": [A], "model_ema.a": B, "model.n": 1}})
    part = checkpoint.subtree("state.model")
    assert (list(part), part.extras, part.tree()["a"][0].tolist()) == (["a.0"], {"n": 1}, A.tolist())
    with pytest.raises(wp.LoadError, match=r"no tensors under 'state\.mod'"):
        checkpoint.subtree("state.mod")


def test_a_tensor_takes_indices_and_axes_as_numpy_does():
    values = np.arange(24).reshape(2, 3, 4)
    tensor = wp.open({"t": values})["t"]
    assert np.array_equal(tensor.transpose(2, 0, 1)[-1], values.transpose(2, 0, 1)[-1])
    with pytest.raises(IndexError, match="index -3 is outside an axis of size 2"):
        tensor[-3]


def test_meta_s_params_json_serves_as_the_config(tmp_path):
    wp.save({"w": np.ones(1)}, tmp_path)
    (tmp_path / "params.json").write_text('{"n_heads": 4}')
    assert wp.open(tmp_path).config() == {"n_heads": 4}
    (tmp_path / "config.json").write_text('{"heads": 2}')
    assert wp.open(tmp_path).config() == {"heads": 2}


def test_a_missing_name_is_a_key_error_with_a_suggestion():
    with pytest.raises(KeyError, match=r"Did you mean 'head\.weight'") as caught:
        wp.open({"head.weight": A})["head.wieght"]
    assert isinstance(caught.value, wp.WeightportError)


def test_reader_tells_absent_from_misshapen_and_keeps_what_it_refused():
    reader = wp.open({"head.0.weight": A, "b.10": B, "b.9": B}).reader()
    with pytest.raises(wp.LoadError, match="not found"):
        reader.take("tail")
    with pytest.raises(wp.LoadError, match="rank 3 was expected"):
        reader.take("head.0.weight", ndim=3)
    with pytest.raises(wp.LoadError, match="has both"):
        reader.take("b.9", "b.10")
    assert reader.remaining() == ["b.9", "b.10", "head.0.weight"]
    assert reader.take("head.weight", "head.0.weight", ndim=2, dtype="float32").tolist() == A.tolist()
    assert reader.remaining() == ["b.9", "b.10"]
    with pytest.raises(wp.LoadError, match="already taken"):
        reader.take("head.0.weight")


def test_sets_as_keys_and_members_come_back(tmp_path):
    groups = {frozenset({1}): {frozenset({2})}, (frozenset({3}), 4): 5}
    wp.save({"w": A, "groups": groups}, tmp_path)
    assert wp.open(tmp_path).extras["groups"] == groups


def test_a_shape_may_be_given_in_numpy_s_integers(tmp_path):
    wp.save({"w": A}, tmp_path)
    tensor = wp.open(tmp_path)["w"]
    wp.save([tensor.reshape(np.array([3, 2])), tensor.broadcast_to(np.array([2, 2, 3]))], tmp_path)
    assert wp.diff(tmp_path, [A.reshape(3, 2), np.stack([A, A])]).ok
