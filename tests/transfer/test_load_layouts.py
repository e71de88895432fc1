"""Where a source's convention comes from, what is ambiguous, and the names that need no recipe."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import keras
import mlx.core as mx
import mlx.nn as mnn
import numpy as np
import orbax.checkpoint as ocp
import pytest
import torch
from flax import linen, nnx, serialization
from safetensors.torch import save_file
from torch import nn

import weightport as wp
from tests.frameworks.twins import TORCH, TWINS, example

IMAGES = np.random.default_rng(0).normal(size=(1, 4, 4, 3)).astype(np.float32)
KEY = jax.random.key(0)


@torch.no_grad()
def on_images(model, images=IMAGES):
    return model(torch.tensor(images).movedim(-1, 1)).movedim(1, -1).numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


SAVERS = {
    "ours.safetensors": wp.save,
    "ours.npz": wp.save,
    "state.safetensors": lambda model, path: wp.save(model.state_dict(), path),
    "torch.pt": lambda model, path: torch.save(model.state_dict(), path),
    "hub.safetensors": lambda model, path: save_file(model.state_dict(), path, {"format": "pt"}),
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_cubic_kernel_is_converted_once(tmp_path, name):
    reference = nn.Conv2d(3, 8, 3)
    SAVERS[name](reference, tmp_path / name)
    once, _ = wp.load(tmp_path / name, into=mnn.Conv2d(3, 8, 3))
    wp.save(once, tmp_path / "mlx.safetensors")
    twice, _ = wp.load(tmp_path / "mlx.safetensors", into=mnn.Conv2d(3, 8, 3))
    assert_close(twice(mx.array(IMAGES)), on_images(reference))


@pytest.mark.parametrize("save", [lambda weights, path: save_file(weights, path), wp.save])
def test_a_cubic_kernel_of_unknown_origin_is_an_error(tmp_path, save):
    reference, path = nn.Conv2d(3, 8, 3), tmp_path / "m.safetensors"
    save(reference.state_dict() if save is not wp.save else wp.open(reference).arrays(), path)
    with pytest.raises(wp.LoadError, match=r'(?s)ambiguous.*weight.*convention="mlx" or convention="torch"'):
        wp.load(path, into=mnn.Conv2d(3, 8, 3))
    model, _ = wp.load(path, into=mnn.Conv2d(3, 8, 3), convention="torch")
    assert_close(model(mx.array(IMAGES)), on_images(reference))
    model, _ = wp.load(path, into=model, convention="mlx")
    np.testing.assert_array_equal(model.weight, reference.weight.detach())


@pytest.mark.parametrize("witness", [lambda: nn.Conv2d(8, 2, 3), lambda: nn.BatchNorm2d(8)])
def test_another_layer_can_show_that_a_cubic_kernel_is_not_foreign(witness):
    source, model = (nn.Sequential(nn.Conv2d(3, 8, 3), witness()) for _ in range(2))
    wp.load(wp.open(source).arrays(), into=model)
    assert torch.equal(model[0].weight, source[0].weight)


def test_sizes_alone_never_choose_a_layout():
    with pytest.raises(wp.LoadError, match=r'(?s)weight is \[8, 4, 1\].*convention="torch"'):
        wp.load(wp.open(nn.Conv1d(4, 8, 1)).arrays(), into=mnn.Conv1d(4, 8, 1))


def test_leaf_names_show_a_foreign_source_but_not_always_which():
    reference = nn.Linear(3, 3)
    model, _ = wp.load(wp.open(reference).arrays(), into=nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
    np.testing.assert_array_equal(model.kernel[...], reference.weight.detach().T)
    abstract = nnx.eval_shape(lambda: nnx.Conv(3, 8, (3, 3), rngs=nnx.Rngs(0)))
    with pytest.raises(wp.LoadError, match='convention="torch" or convention="mlx"'):
        wp.load(wp.open(nn.Conv2d(3, 8, 3)).arrays(), into=abstract)


def test_a_recipes_result_is_taken_as_it_is_unless_it_has_a_convention():
    reference, rules = nn.ModuleDict({"old": nn.Conv2d(3, 8, 3)}), [{"from": "old.{leaf}", "to": "{leaf}"}]
    model, _ = wp.load(reference, into=mnn.Conv2d(3, 8, 3), recipe={"rules": rules})
    np.testing.assert_array_equal(model.weight, reference.old.weight.detach())
    wp.load(reference, into=model, recipe={"rules": rules}, convention="torch")
    assert_close(model(mx.array(IMAGES)), on_images(reference.old))


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_a_square_transposed_convolution_follows_the_live_layer_or_the_option(tmp_path, transpose_kernel):
    reference = nn.ConvTranspose2d(3, 3, 3, stride=2, bias=False)
    settings = {"strides": (2, 2), "padding": "VALID", "use_bias": False, "transpose_kernel": transpose_kernel}
    abstract = nnx.eval_shape(lambda: nnx.ConvTranspose(3, 3, (3, 3), **settings, rngs=nnx.Rngs(0)))
    model, _ = wp.load(reference, into=abstract)
    assert_close(model(IMAGES), on_images(reference))

    wp.save(model, tmp_path / "nnx.safetensors")
    back, _ = wp.load(tmp_path / "nnx.safetensors", into=nn.ConvTranspose2d(3, 3, 3, stride=2, bias=False))
    assert torch.equal(back.weight, reference.weight)
    settings["transpose_kernel"] ^= True
    other = nnx.eval_shape(lambda: nnx.ConvTranspose(3, 3, (3, 3), **settings, rngs=nnx.Rngs(0)))
    assert_close(wp.load(model, into=other)[0](IMAGES), on_images(reference))

    module = linen.ConvTranspose(3, (3, 3), **settings)
    like = jax.eval_shape(module.init, KEY, IMAGES)
    with pytest.raises(wp.LoadError, match=r"fits as conv_transpose or conv_transpose_kernel.*layers="):
        wp.load(reference, into=like)
    form = "conv_transpose" if transpose_kernel else "conv_transpose_kernel"
    assert_close(module.apply(wp.load(reference, into=like, layers={"*": form})[0], IMAGES), on_images(reference))


def test_a_tree_needs_the_layer_type_from_the_source_or_the_option(tmp_path):
    reference, module = nn.Conv2d(3, 3, 2), linen.Conv(3, (2, 2), padding="VALID")
    like = jax.eval_shape(module.init, KEY, IMAGES)
    torch.save(reference.state_dict(), tmp_path / "m.pt")
    wp.save({"wrapper": reference}, tmp_path / "m.safetensors")
    with pytest.raises(wp.LoadError, match="fits as conv or conv_transpose"):
        wp.load(tmp_path / "m.pt", into=like)
    for source, options in [("m.pt", {"layers": {"*": "conv"}}), ("m.safetensors", {"subtree": "wrapper"})]:
        assert_close(module.apply(wp.load(tmp_path / source, into=like, **options)[0], IMAGES), on_images(reference))


class Handwritten(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(shape))


def test_a_handwritten_square_layer_is_not_assumed_to_be_linear():
    with pytest.raises(wp.LoadError, match="handwritten"):
        wp.load(Handwritten(3, 3), into=mnn.Linear(3, 3, bias=False))
    source = Handwritten(3, 3)
    model, _ = wp.load(source, into=mnn.Linear(3, 3, bias=False), layers={"*": "linear"})
    np.testing.assert_array_equal(model.weight, source.weight.detach())
    norm, _ = wp.load(source := Handwritten(6), into=TWINS["nnx"].build("rms_norm"))
    np.testing.assert_array_equal(norm.scale[...], source.weight.detach())


def test_the_nnx_gru_takes_torchs_only_without_the_last_bias():
    reference, x = TORCH.build("gru"), example("gru")
    abstract = nnx.eval_shape(lambda: nnx.RNN(nnx.GRUCell(6, 4, rngs=nnx.Rngs(0))))
    with pytest.raises(wp.LoadError, match=r"Unused.*\n  bias_hh_l0"):
        wp.load(reference, into=abstract)
    reference.bias_hh_l0.data[8:] = 0
    assert_close(wp.load(reference, into=abstract)[0](x), TORCH.run("gru", reference, x))


def test_grus_that_compute_otherwise_are_refused():
    reference, x = nn.GRU(6, 4, bias=False), example("gru")
    other = keras.layers.GRU(4, reset_after=False, use_bias=False, recurrent_initializer="zeros")
    other.build(x.shape)
    haiku = hk.transform(lambda: hk.GRU(4)(x[:, 0], jnp.zeros((2, 4))))
    for like in (other, jax.eval_shape(haiku.init, KEY)):
        with pytest.raises(wp.LoadError, match="weight_ih_l0"):
            wp.load(reference, into=like)


def test_counters_are_dropped_and_initialized():
    reference, x = TORCH.build("batch_norm"), example("batch_norm")
    pair = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", inference=True, mode="ema")
    pair, report = wp.load(reference, into=pair)
    assert_close(TWINS["equinox"].run("batch_norm", pair, x), TORCH.run("batch_norm", reference, x))
    assert (report.dropped, report.initialized) == (["num_batches_tracked"], ["ema_first_time_index"])
    bare, _ = wp.load(reference, into=eqx.nn.BatchNorm(4, "batch", inference=True, mode="ema"))
    np.testing.assert_array_equal(eqx.nn.State(bare).get(bare.ema_state_index)[1], reference.running_var)


def test_equinox_statistics_lose_their_bias_on_the_way_out():
    x = example("batch_norm")
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")
    _, state = jax.vmap(norm, (0, None), (0, None), "batch")(x.transpose(0, 2, 1), state)
    model, _ = wp.load((norm, state), into=nn.BatchNorm1d(4))
    assert_close(model.running_mean, x.mean((0, 1)))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(3))
        self.blocks = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3, 1e-6), nn.Linear(3, 2))

    def forward(self, x):
        return self.blocks(x + self.token)


class LinenNetwork(linen.Module):
    def setup(self):
        self.token = self.param("token", linen.with_partitioning(linen.initializers.zeros, ("model",)), (3,))
        self.blocks = [linen.Dense(3), linen.LayerNorm(), linen.Dense(2)]

    def __call__(self, x):
        first, norm, last = self.blocks
        return last(norm(first(x + self.token)))


class NnxNetwork(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.token = nnx.Param(jnp.zeros(3))
        self.blocks = nnx.Sequential(
            nnx.Linear(3, 3, rngs=rngs), nnx.LayerNorm(3, rngs=rngs), nnx.Linear(3, 2, rngs=rngs)
        )
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.blocks(x + self.token))


def test_a_model_that_keeps_its_module_names_travels_through_each_frameworks_own_files(tmp_path):
    reference, module = Network(), LinenNetwork()
    expected = reference(torch.tensor(IMAGES)).detach()
    variables, _ = wp.load(reference, into=jax.eval_shape(module.init, KEY, IMAGES))
    assert_close(module.apply(variables, IMAGES), expected)

    (tmp_path / "linen.msgpack").write_bytes(serialization.to_bytes(linen.unbox(variables)))
    model, report = wp.load(tmp_path / "linen.msgpack", into=nnx.eval_shape(NnxNetwork))
    assert_close(model(IMAGES), expected)
    assert sorted(report.initialized) == ["dropout.rngs.count", "dropout.rngs.key"]

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", nnx.state(model, nnx.Param))
    assert_close(wp.load(tmp_path / "orbax", into=nnx.eval_shape(NnxNetwork))[0](IMAGES), expected)

    back, report = wp.load(model, into=Network())
    assert torch.equal(back(torch.tensor(IMAGES)), expected) and len(report.dropped) == 2


def test_haiku_paths_lose_their_root():
    class Net(hk.Module):
        def __call__(self, x):
            x += hk.get_parameter("token", [3], init=jnp.zeros)
            x = hk.LayerNorm(-1, True, True, 1e-6, name="blocks_1")(hk.Linear(3, name="blocks_0")(x))
            return hk.Linear(2, name="blocks_2")(x)

    reference, net = Network(), hk.transform(lambda x: Net()(x))
    parameters, _ = wp.load(reference, into=jax.eval_shape(net.init, KEY, IMAGES))
    assert_close(net.apply(parameters, None, IMAGES), reference(torch.tensor(IMAGES)).detach())


def keras_network(*names):
    layers = keras.layers
    first, second = (
        layers.Dense(size, kernel_initializer="zeros", name=name) for size, name in zip((3, 2), names, strict=True)
    )
    return keras.Sequential([keras.Input((4, 4, 3)), first, layers.LayerNormalization(epsilon=1e-6), second])


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.safetensors"])
def test_keras_layers_match_by_position_and_in_keras_files(tmp_path, name):
    reference = Network().blocks
    model, _ = wp.load(reference, into=keras_network("first", None))
    savers = {"m.keras": model.save, "m.weights.h5": model.save_weights}
    savers.get(name, lambda path: wp.save(model, path))(tmp_path / name)
    other, _ = wp.load(tmp_path / name, into=keras_network("first", None))
    assert_close(other(IMAGES), reference(torch.tensor(IMAGES)).detach())


def test_equinox_leaves_get_their_names_from_the_model(tmp_path):
    def build(value):
        norm = [eqx.nn.Dropout(value / 10), eqx.nn.BatchNorm(2, "batch", mode="ema")]
        return eqx.nn.Lambda({"z": jnp.full(2, value), "a": jnp.full(2, value + 1, jnp.bfloat16), "norm": norm})

    saved = eqx.nn.make_with_state(build)(3.0)
    eqx.tree_serialise_leaves(tmp_path / "m.eqx", saved)
    loaded, _ = wp.load(tmp_path / "m.eqx", into=eqx.filter_eval_shape(eqx.nn.make_with_state(build), 5.0))
    assert eqx.tree_equal(loaded, saved)
    with pytest.raises(wp.LoadError, match=r"10 leaves without names, but the model has 7.*\(model, state\)"):
        wp.load(tmp_path / "m.eqx", into=saved[0])


@pytest.mark.filterwarnings("ignore:.*weight_norm.*")
@pytest.mark.parametrize("dim", [0, 2, None])
@pytest.mark.parametrize("old_first", [True, False])
def test_weight_norm_loads_into_its_other_spelling_and_into_a_plain_weight(dim, old_first):
    own, other = (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm)[:: 1 if old_first else -1]
    source, x = own(nn.Conv1d(4, 4, 3), dim=dim), torch.randn(1, 4, 5)
    (source.weight_g if old_first else source.parametrizations.weight.original0).data *= 2
    expected = source(x).detach()
    for model in (other(nn.Conv1d(4, 4, 3), dim=dim), nn.Conv1d(4, 4, 3)):
        assert_close(wp.load(source, into=model)[0](x).detach(), expected)
    model, _ = wp.load(source, into=mnn.Conv1d(4, 4, 3))
    assert_close(model(mx.array(x.mT.numpy())), expected.mT)


def test_a_file_has_no_groups_so_they_are_the_models(tmp_path):
    reference, x = TORCH.build("grouped_transposed"), example("grouped_transposed")
    torch.save(reference.state_dict(), tmp_path / "m.pt")
    layer, _ = wp.load(tmp_path / "m.pt", into=TWINS["equinox"].build("grouped_transposed"))
    assert_close(TWINS["equinox"].run("grouped_transposed", layer, x), on_images(reference, x))


def test_a_stated_convention_is_never_overruled_by_sizes():
    with pytest.raises(
        wp.LoadError, match=r'(?s)the model expects.*taken to have the layouts of torch.*convention="mlx"'
    ):
        wp.load(nn.Conv2d(3, 8, 4), into=mnn.Conv2d(4, 8, (3, 4)))


def test_a_handwritten_layer_may_keep_torchs_leaf_names():
    reference = TORCH.build("batch_norm")
    zeros = {name: np.zeros_like(array) for name, array in wp.open(reference).arrays().items()}
    model = nnx.Dict({name: nnx.Param(jnp.asarray(array)) for name, array in zeros.items()})
    np.testing.assert_equal(wp.open(wp.load(reference, into=model)[0]).arrays(), wp.open(reference).arrays())


def test_a_bilinear_layer_swaps_its_inputs_for_mlx():
    reference, (first, second) = nn.Bilinear(3, 3, 2), torch.randn(2, 5, 3)
    model, _ = wp.load(reference, into=mnn.Bilinear(3, 3, 2))
    assert_close(model(mx.array(first), mx.array(second)), reference(first, second).detach())
    with pytest.raises(wp.LoadError, match="ambiguous"):
        wp.load(wp.open(reference).arrays(), into=model)


def test_layers_of_one_shape_can_be_given_different_types():
    reference = nn.ModuleDict({name: nn.ConvTranspose1d(3, 3, 2, bias=False) for name in ("a", "b")})
    like = {name: {"kernel": jax.ShapeDtypeStruct((2, 3, 3), "float32")} for name in reference}
    tree, _ = wp.load(reference, into=like, layers={"a": "conv_transpose", "b": "conv_transpose_kernel"})
    np.testing.assert_array_equal(tree["a"]["kernel"], reference.a.weight.detach().permute(2, 0, 1).flip(0))
    np.testing.assert_array_equal(tree["b"]["kernel"], reference.b.weight.detach().permute(2, 1, 0))


def inputs_first():
    """Like GPT-2's attention, as a file has it: the fused layer shows that the square one has its inputs first."""
    shapes = {"fused.weight": (3, 9), "fused.bias": (9,), "out.weight": (3, 3), "out.bias": (3,)}
    return {name: np.random.default_rng(0).normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def transposing(*layers):
    rules = [{"from": f"{layer}.weight", "to": f"{layer}.weight", "ops": ["transpose"]} for layer in layers]
    return {"recipe": {"rules": rules, "otherwise": "keep"}}


@pytest.mark.parametrize("options", [{}, transposing("fused")])
def test_a_square_layer_is_doubted_if_its_neighbours_have_their_inputs_first(options):
    source, model = inputs_first(), nn.ModuleDict({"fused": nn.Linear(3, 9), "out": nn.Linear(3, 3)})
    with pytest.raises(wp.LoadError, match=r"either way round.*\n  out\n"):
        wp.load(source, into=model, **options)
    wp.load(source, into=model, **transposing("fused", "out"))
    np.testing.assert_array_equal(model.out.weight.detach(), source["out.weight"].T)
    wp.load(source, into=model, **transposing("fused"), layers={"*": "linear"})
    np.testing.assert_array_equal(model.out.weight.detach(), source["out.weight"])


def test_a_square_layer_is_doubted_alone_but_not_where_it_keeps_its_layout():
    source, linear = inputs_first(), nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    with pytest.raises(wp.LoadError, match="either way round"):
        wp.load(source, into=linear, subtree="out", convention="torch")
    renaming = {"rules": [{"from": "weight", "to": "kernel"}], "otherwise": "keep"}
    wp.load(source, into=linear, subtree="out", recipe=renaming)
    np.testing.assert_array_equal(linear.kernel[...], source["out.weight"])
    for handwritten in (Handwritten(3, 3), nnx.Dict(weight=nnx.Param(jnp.zeros((3, 3))))):
        model, _ = wp.load(source, into=handwritten, subtree="out", allow_unused="bias", convention="torch")
        np.testing.assert_array_equal(wp.open(model)["weight"].numpy(), source["out.weight"])
