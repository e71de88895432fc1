"""Kinds of layer and of storage that the transformer designs do not cover. Each port's names are meaningless."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from flax import linen, nnx
from torch import nn

import weightport as wp
from tests.inference.small_models import Net, arrays, assert_same, example, on, randomized


def test_a_linear_after_a_flattened_image_gets_its_inputs_reordered():
    class Port(nnx.Module):
        def __init__(self, rngs):
            self.b = nnx.Linear(4 * 4 * 5, 7, rngs=rngs)
            self.a = nnx.Conv(3, 5, (3, 3), padding="VALID", rngs=rngs)

        def __call__(self, x):
            return self.b(nnx.relu(self.a(x)).reshape(len(x), -1))

    reference = randomized(nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU(), nn.Flatten(), nn.Linear(80, 7)))
    x = example(2, 3, 6, 6)
    result = wp.port(reference, Port(nnx.Rngs(0)), run_reference=on(x), run=lambda m: m(x.transpose(0, 2, 3, 1)))
    weight = arrays(reference)["3.weight"].reshape(7, 5, 4, 4)
    assert_same(arrays(result.model), {"b.kernel": weight.transpose(2, 3, 1, 0).reshape(80, 7)})


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_transposed_and_depthwise_convolutions(transpose_kernel):
    class Port(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.Conv(4, (3, 3), padding="VALID", feature_group_count=4, name="z")(x)
            return linen.ConvTranspose(4, (2, 2), (2, 2), "VALID", transpose_kernel=transpose_kernel, name="y")(x)

    reference = randomized(nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.ConvTranspose2d(4, 4, 2, stride=2)))
    x = example(1, 4, 6, 6)
    image = x.transpose(0, 2, 3, 1)
    abstract = jax.eval_shape(Port().init, jax.random.key(0), image)
    result = wp.port(reference, abstract, run_reference=on(x), run=lambda v: Port().apply(v, image))
    weights = arrays(reference)
    kernel = weights["1.weight"].transpose(2, 3, 1, 0)
    expected = {
        "params.z.kernel": weights["0.weight"].transpose(2, 3, 1, 0),
        "params.y.kernel": kernel if transpose_kernel else kernel.swapaxes(2, 3)[::-1, ::-1],
    }
    assert_same(arrays(result.model), expected)


def test_twin_branches_called_in_another_order_keep_their_statistics():
    def branch():
        return nn.Sequential(nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))

    def backwards(net, x):
        second = net.p(x)
        return torch.cat([net.q(x), second], 1)

    reference = randomized(Net(lambda net, x: torch.cat([net.a(x), net.b(x)], 1), a=branch(), b=branch()))
    x = example(2, 3, 8)
    result = wp.port(reference, Net(backwards, p=branch(), q=branch()).eval(), run_reference=on(x), run=on(x))
    expected = {{"a": "q", "b": "p"}[name[0]] + name[1:]: value for name, value in arrays(reference).items()}
    assert_same(arrays(result.model), expected)


def test_torch_attention_into_kernels_with_an_axis_for_heads():
    class Port(linen.Module):
        @linen.compact
        def __call__(self, x):
            for i in range(2):
                x = linen.LayerNorm(1e-5, name=f"c{i}")(x + linen.MultiHeadAttention(2, name=f"d{i}")(x))
                hidden = linen.relu(linen.Dense(16, name=f"b{i}")(x))
                x = linen.LayerNorm(1e-5, name=f"a{i}")(x + linen.Dense(16, name=f"e{i}")(hidden))
            return x

    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
    reference = randomized(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False))
    x = example(2, 5, 16)
    result = wp.port(
        reference, Port().init(jax.random.key(0), x), run_reference=on(x), run=lambda v: Port().apply(v, x)
    )
    weights = arrays(reference)
    expected = {
        "params.d1.key.kernel": weights["layers.1.self_attn.in_proj_weight"][16:32].T.reshape(16, 2, 8),
        "params.d1.key.bias": weights["layers.1.self_attn.in_proj_bias"][16:32].reshape(2, 8),
        "params.d0.out.kernel": weights["layers.0.self_attn.out_proj.weight"].T.reshape(2, 8, 16),
    }
    assert_same(arrays(result.model), expected)


def test_plain_functions_of_a_stacked_tree():
    def block():
        return Net(
            lambda net, x: x + net.b(torch.tanh(net.a(net.n(x)))),
            n=nn.LayerNorm(8),
            a=nn.Linear(8, 8),
            b=nn.Linear(8, 8),
        )

    def apply(tree):
        def step(h, p):
            normed = jax.nn.standardize(h, epsilon=1e-5) * p["z"] + p["s"]
            return h + jnp.tanh(normed @ p["y"] + p["u"]) @ p["x"] + p["t"], None

        return jax.lax.scan(step, jnp.asarray(x), tree)[0]

    reference, x = randomized(nn.Sequential(*(block() for _ in range(3)))), example(4, 8)
    tree = {name: jnp.ones((3, 8, 8) if name in "xy" else (3, 8)) for name in "stuxyz"}
    result = wp.port(reference, tree, run_reference=on(x), run=apply)
    names = {"z": "n.weight", "s": "n.bias", "y": "a.weight", "u": "a.bias", "x": "b.weight", "t": "b.bias"}
    weights = arrays(reference)
    expected = {ours: np.stack([weights[f"{i}.{theirs}"].T for i in range(3)]) for ours, theirs in names.items()}
    assert_same(arrays(result.model), expected)
    assert len(result.recipe.rules) <= 6


def test_a_stack_is_taken_apart():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + linen.Dense(6)(jnp.tanh(linen.Dense(6)(x))), None

    scanned = linen.scan(Layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)()
    x = example(4, 6)
    variables = jax.tree.map(lambda leaf: leaf + example(*leaf.shape) / 9, scanned.init(jax.random.key(0), x, None))
    blocks = [
        Net(lambda net, x: x + net.a(torch.tanh(net.b(x))), a=nn.Linear(6, 6), b=nn.Linear(6, 6)) for _ in range(3)
    ]
    result = wp.port(variables, nn.Sequential(*blocks), run_reference=lambda v: scanned.apply(v, x, None)[0], run=on(x))
    inner = variables["params"]["Dense_1"]
    assert_same(arrays(result.model), {"2.b.weight": inner["kernel"][2].T, "1.b.bias": inner["bias"][1]})


def test_a_stack_whose_layers_come_from_anywhere():
    def forward(net, x):
        for weight in net.stack:
            x = torch.tanh(x @ weight)
        return x

    layers = {name: nn.Linear(6, 6, bias=False) for name in ("first", "then", "last")}
    chain = lambda net, x: torch.tanh(net.last(torch.tanh(net.then(torch.tanh(net.first(x))))))  # noqa: E731
    reference, x = randomized(Net(chain, **layers)), example(4, 6)
    result = wp.port(reference, Net(forward, stack=torch.ones(3, 6, 6)), run_reference=on(x), run=on(x))
    assert_same(arrays(result.model), {"stack": np.stack([layer.weight.detach().T for layer in layers.values()])})


def test_missing_biases_are_zeros_and_computed_tables_stay():
    def forward(net, x):
        q, k, v = net.z(x * net.y).chunk(3, -1)
        return net.x(F.scaled_dot_product_attention(q, k, v))

    def reference_forward(net, x):
        x = x * torch.linspace(1, 2, 8)
        return net.out(F.scaled_dot_product_attention(net.q(x), net.k(x), net.v(x)))

    layers = {name: nn.Linear(8, 8, bias=name in "qv") for name in ("q", "k", "v", "out")}
    reference, x = randomized(Net(reference_forward, **layers)), example(2, 5, 8)
    port = Net(forward, x=nn.Linear(8, 8), z=nn.Linear(8, 24))
    port.register_buffer("y", torch.linspace(1, 2, 8))
    result = wp.port(reference, port, run_reference=on(x), run=on(x))
    weights = arrays(reference)
    expected = {"z.bias": np.r_[weights["q.bias"], np.zeros(8), weights["v.bias"]], "x.bias": np.zeros(8)}
    assert_same(arrays(result.model), expected | {"y": torch.linspace(1, 2, 8).numpy()})
    assert "leave: y" in result.recipe.text


def test_a_shorter_position_table_that_skips_two_rows():
    def model(rows, offset):
        forward = lambda net, x: net.a(x) + net.b(torch.arange(x.shape[1]) + offset)  # noqa: E731
        return Net(forward, a=nn.Embedding(11, 4), b=nn.Embedding(rows, 4))

    reference, x = randomized(model(14, 2)), np.array([[1, 5, 2]])
    result = wp.port(reference, model(6, 0), run_reference=on(x), run=on(x))
    assert_same(arrays(result.model), {"b.weight": arrays(reference)["b.weight"][2:8]})


def test_patches_by_convolution_become_patches_by_reshaping():
    def forward(net, x):
        return net.a(x.reshape(2, 3, 2, 4, 2, 4).permute(0, 2, 4, 3, 5, 1).reshape(2, 4, 48)) * net.b + net.c

    def reference_forward(net, x):
        return net.patch(x).flatten(2).mT * net.gain + net.positions

    members = {
        "patch": nn.Conv2d(3, 6, 4, 4),
        "gain": torch.ones(6),
        "unused": torch.ones(6),
        "positions": torch.ones(1, 4, 6),
    }
    reference, x = randomized(Net(reference_forward, **members)), example(2, 3, 8, 8)
    result = wp.port(
        reference, Net(forward, a=nn.Linear(48, 6), b=torch.ones(6), c=torch.ones(4, 6)), run_reference=on(x), run=on(x)
    )
    weights = arrays(reference)
    assert_same(
        arrays(result.model),
        {"a.weight": weights["patch.weight"].transpose(0, 2, 3, 1).reshape(6, 48), "b": weights["gain"]},
    )


def test_experts_stacked_in_one_tensor():
    def reference_forward(net, x):
        outputs = torch.stack([expert(x) for expert in net.experts], -1)
        return (outputs * net.router(x).softmax(-1)[:, None]).sum(-1)

    def forward(net, x):
        hidden = torch.einsum("bi,eih->beh", x, net.b).relu()
        return torch.einsum("beh,eho,be->bo", hidden, net.a, net.c(x).softmax(-1))

    experts = [nn.Sequential(nn.Linear(6, 10, bias=False), nn.ReLU(), nn.Linear(10, 6, bias=False)) for _ in range(5)]
    reference, x = (
        randomized(Net(reference_forward, experts=nn.ModuleList(experts), router=nn.Linear(6, 5))),
        example(7, 6),
    )
    port = Net(forward, a=torch.ones(5, 10, 6), b=torch.ones(5, 6, 10), c=nn.Linear(6, 5))
    result = wp.port(reference, port, run_reference=on(x), run=on(x))
    assert_same(arrays(result.model), {"b": np.stack([expert[0].weight.detach().T for expert in experts])})


@pytest.fixture
def normalized():
    layers = [nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.BatchNorm1d(4)]
    return randomized(nn.Sequential(*layers)), example(5, 4)


def test_statistics_in_haiku_state(normalized):
    def forward(x, training):
        x = hk.BatchNorm(True, True, 0.9, name="d")(hk.Linear(4, name="c")(x), training)
        return hk.BatchNorm(True, True, 0.9, name="b")(hk.Linear(4, name="a")(jnp.tanh(x)), training)

    (reference, x), net = normalized, hk.without_apply_rng(hk.transform_with_state(forward))
    fresh = net.init(jax.random.key(0), x, True)
    _, state = wp.port(reference, fresh, run_reference=on(x), run=lambda pair: net.apply(*pair, x, False)[0]).model
    assert np.array_equal(state["b/~/var_ema"]["average"][0], arrays(reference)["4.running_var"])
    assert not state["b/~/var_ema"]["hidden"].any()


def test_statistics_in_equinox_state(normalized):
    def create(key):
        norms = [eqx.nn.BatchNorm(4, "batch", mode="ema", inference=True) for _ in range(2)]
        first, second = (eqx.nn.Linear(4, 4, key=own) for own in jax.random.split(key))
        return eqx.nn.Sequential([first, norms[0], eqx.nn.Lambda(jnp.tanh), second, norms[1]])

    def run(pair):
        return jax.vmap(pair[0], in_axes=(0, None), out_axes=(0, None))(x, pair[1])[0]

    (reference, x), model = normalized, create(jax.random.key(0))
    model, state = wp.port(reference, (model, eqx.nn.State(model)), run_reference=on(x), run=run).model
    assert np.array_equal(state.get(model.layers[4].ema_state_index)[1], arrays(reference)["4.running_var"])


def test_batch_norms_are_folded_into_a_port_that_has_none():
    def forward(x):
        x = jax.nn.relu(hk.Conv1D(4, 3, padding="VALID", name="z")(x))
        return hk.Conv1D(4, 2, padding="VALID", name="y")(x)

    layers = [nn.Conv1d(4, 4, 3, bias=False), nn.BatchNorm1d(4, 0.1), nn.ReLU(), nn.Conv1d(4, 4, 2), nn.BatchNorm1d(4)]
    reference, x = randomized(nn.Sequential(*layers)), example(2, 4, 9)
    net = hk.without_apply_rng(hk.transform(forward))
    result = wp.port(
        reference, net.init(jax.random.key(0), x.mT), run_reference=on(x), run=lambda p: net.apply(p, x.mT)
    )
    for name, place in {"z": 0, "y": 3}.items():
        folded = arrays(nn.utils.fuse_conv_bn_eval(reference[place], reference[place + 1]))
        np.testing.assert_allclose(result.model[name]["w"], folded["weight"].T, rtol=1e-5)
        np.testing.assert_allclose(result.model[name]["b"], folded["bias"], rtol=1e-5)


def test_batch_norms_become_a_scale_and_a_shift(normalized):
    def affine():
        return Net(lambda net, x: x * net.scale + net.shift, scale=torch.ones(4), shift=torch.zeros(4))

    reference, x = normalized
    port = nn.Sequential(nn.Linear(4, 4), affine(), nn.Tanh(), nn.Linear(4, 4), affine())
    wp.port(reference, port, run_reference=on(x), run=on(x))
    torch.testing.assert_close(port[4].scale, reference[4].weight / (reference[4].running_var + 1e-5).sqrt())


def test_without_runs_layers_that_may_need_a_norm_folded_in_are_guesses():
    reference = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    assert wp.infer(reference, nn.Linear(3, 4)).rules[0].guessed


def test_a_scale_and_a_shift_from_one_layer_change_places():
    def model(order):
        def forward(net, x):
            halves = net.a(x).chunk(2, -1)
            return net.b(x[:, :4] * halves[order] + halves[1 - order])

        return Net(forward, a=nn.Linear(8, 8), b=nn.Linear(4, 3))

    reference, x = randomized(model(0)), example(5, 8)
    result = wp.port(reference, model(1), run_reference=on(x), run=on(x))
    assert_same(arrays(result.model), {"a.weight": np.roll(arrays(reference)["a.weight"], 4, axis=0)})
    assert wp.infer(reference, Net(None, c=nn.Linear(8, 8), d=nn.Linear(4, 3))).guessed


def test_a_module_that_the_port_lacks_is_dropped_by_one_rule():
    unused = Net(None, a=nn.Linear(2, 3), b=nn.Sequential(nn.Linear(5, 2), nn.LayerNorm(2)))
    reference, x = randomized(Net(lambda net, x: net.used(x), used=nn.Linear(4, 4), tower=unused)), example(3, 4)
    recipe = wp.port(reference, nn.Linear(4, 4), run_reference=on(x), run=on(x)).recipe
    assert [rule.source.text for rule in recipe.rules if rule.action == "drop"] == ["tower.{rest...}"]


def test_the_random_state_of_a_reference_is_dropped():
    rngs, x = nnx.Rngs(0), example(3, 4)
    reference = nnx.Sequential(nnx.Linear(4, 5, rngs=rngs), nnx.Dropout(0.5, deterministic=True, rngs=rngs))
    result = wp.port(reference, nn.Linear(4, 5), run_reference=lambda model: model(x), run=on(x))
    assert_same(arrays(result.model), {"weight": np.asarray(reference.layers[0].kernel[...]).T})


def test_a_matrix_is_dealt_head_by_head_into_stacks_of_which_one_is_transposed():
    def attend(x, keys, values):
        return (x[:, None, :, :4] @ keys.mT).softmax(-1) @ values

    def fused(net, x):
        return attend(x, *net.a(x).unflatten(-1, (3, 9)).transpose(1, 2).split([4, 5], -1))

    def stacked(net, x):
        return attend(x, x[:, None] @ net.p, x[:, None] @ net.q.mT)

    reference, x = randomized(Net(fused, a=nn.Linear(8, 27, bias=False))), example(2, 6, 8)
    port = Net(stacked, q=torch.zeros(3, 5, 8), p=torch.zeros(3, 8, 4))
    result = wp.port(reference, port, run_reference=on(x), run=on(x))
    heads = arrays(reference)["a.weight"].reshape(3, 9, 8)
    assert_same(arrays(result.model), {"p": heads[:, :4].swapaxes(1, 2), "q": heads[:, 4:]})
