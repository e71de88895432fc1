"""The one table of conventions.

Roles: `weight` and `bias`; a norm's `scale`, `offset`, `mean` and `variance`; attention's `q.weight`, `o.bias` and so
on; a recurrent gate's matrices for the input and the state (`x.f`, `h.f`) and their biases (`bx.f`, `bh.f`).
A plain RNN has the one gate `s`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from weightport.frameworks.conventions import special
from weightport.frameworks.conventions.forms import Form, Leaf
from weightport.frameworks.conventions.special import MANY_STEPS, Counter


@dataclass(frozen=True, eq=False)
class Convention:
    forms: Sequence[Form]
    collections: Sequence[str] = ()
    """The keys under which a tree keeps its parameters apart from its statistics."""

    @cached_property
    def leaf_names(self) -> set[str]:
        return {name for form in self.forms for name in form.leaf_names}


def _form(name: str, *leaves: Leaf, kind: str = "") -> Form:
    return Form(name, kind or name, leaves)


def _affine(name: str, weight: Leaf, bias: str = "bias", bias_axes: str = "o", kind: str = "") -> Form:
    return _form(name, weight, Leaf(bias, "bias", bias_axes), kind=kind)


def _weight(name: str, axes: str, *, flipped: bool = False) -> Leaf:
    return Leaf(name, "weight", axes, flipped)


def _norm(scale: str, offset: str, mean: str, variance: str, *more: Leaf) -> Form:
    names = {"scale": scale, "offset": offset, "mean": mean, "variance": variance}
    return _form("norm", *(Leaf(name, role) for role, name in names.items()), *more)


def _attention(names: str, inward: Form, outward: Form, *more: Leaf) -> Form:
    """The query, key, value and output projections are linear layers with these names."""
    projections = zip(names.split(), "qkvo", (inward, inward, inward, outward), strict=True)
    leaves = [
        replace(leaf, name=f"{name}.{leaf.name}", roles=f"{role}.{leaf.roles}")
        for name, role, form in projections
        for leaf in form.leaves
    ]
    return _form("attention", *leaves, *more)


def _gates(template: str, gates: Iterable[str]) -> str:
    return " ".join(template.replace("*", gate) for gate in gates)


def _matrices(for_input: str, for_state: str, gates: str, axes: str) -> list[Leaf]:
    return [Leaf(for_input, _gates("x.*", gates), axes), Leaf(for_state, _gates("h.*", gates), axes)]


def _rnn(for_input: str, for_state: str, bias: str, axes: str) -> list[Leaf]:
    return [*_matrices(for_input, for_state, "s", axes), Leaf(bias, "bx.s+bh.s")]


def _lstm(for_input: str, for_state: str, bias: str, axes: str) -> list[Leaf]:
    return [*_matrices(for_input, for_state, "ifgo", axes), Leaf(bias, _gates("bx.*+bh.*", "ifgo"))]


def _gru(for_input: str, for_state: str, bias: str, axes: str) -> list[Leaf]:
    """The state's bias for the new gate lies inside the reset gate's product, so it cannot join the sum."""
    return [*_matrices(for_input, for_state, "rzn", axes), Leaf(bias, "bx.r+bh.r bx.z+bh.z bx.n")]


def _torch_recurrent(name: str, gates: str) -> Form:
    leaves: list[Leaf] = []
    for end in ("_l0", ""):  # A whole layer, or a cell.
        leaves += _matrices(f"weight_ih{end}", f"weight_hh{end}", gates, "oi")
        leaves += [
            Leaf(f"bias_ih{end}", _gates("bx.*", gates)),
            special.StateBias(f"bias_hh{end}", _gates("bh.*", gates)),
        ]
    return _form(name, *leaves)


def _flax_gates(gates: str) -> list[Leaf]:
    return [leaf for gate in gates for leaf in _matrices(f"i{gate}.kernel", f"h{gate}.kernel", gate, "io")]


_LINEAR_OI = _affine("linear", _weight("weight", "oi"))
_LINEAR_IO = _affine("linear", _weight("kernel", "io"))
_LINEAR_HAIKU = _affine("linear", _weight("w", "io"), "b")
_TO_HEADS = _affine("linear", _weight("kernel", "iO"), bias_axes="O")
_FROM_HEADS = _affine("linear", _weight("kernel", "Io"))
_CONV_OIK = _affine("conv", _weight("weight", "oik"))
_CONV_KIO = _affine("conv", _weight("kernel", "kio"))
_CONV_TRANSPOSE_TORCH = _affine("conv_transpose", special.InputsFirst("weight", "weight", "iok"))
_EMBEDDING = _form("embedding", _weight("weight", "oi"))

_TORCH = [
    _LINEAR_OI,
    _affine("bilinear", _weight("weight", "oik")),
    _CONV_OIK,
    _CONV_TRANSPOSE_TORCH,
    _EMBEDDING,
    _norm("weight", "bias", "running_mean", "running_var", Counter("num_batches_tracked")),
    _form(
        "attention",
        Leaf("in_proj_weight", "q.weight k.weight v.weight", "oi"),
        *(Leaf(f"{role}_proj_weight", f"{role}.weight", "oi") for role in "qkv"),
        Leaf("in_proj_bias", "q.bias k.bias v.bias"),
        Leaf("out_proj.weight", "o.weight", "oi"),
        Leaf("out_proj.bias", "o.bias"),
    ),
    _torch_recurrent("rnn", "s"),
    _torch_recurrent("lstm", "ifgo"),
    _torch_recurrent("gru", "rzn"),
]

_MLX = [
    _LINEAR_OI,
    _affine("bilinear", _weight("weight", "oki")),
    _affine("conv", _weight("weight", "oki")),
    _affine("conv_transpose", _weight("weight", "oki")),
    _EMBEDDING,
    _norm("weight", "bias", "running_mean", "running_var"),
    _attention("query_proj key_proj value_proj out_proj", _LINEAR_OI, _LINEAR_OI),
    _form("rnn", *_rnn("Wxh", "Whh", "bias", "oi")),
    _form("lstm", *_lstm("Wx", "Wh", "bias", "oi")),
    _form("gru", *_gru("Wx", "Wh", "b", "oi"), Leaf("bhn", "bh.n")),
]

_FLAX = [
    _LINEAR_IO,
    _TO_HEADS,
    _FROM_HEADS,
    _CONV_KIO,
    _affine("conv_transpose", _weight("kernel", "kio", flipped=True)),
    _affine("conv_transpose_kernel", _weight("kernel", "koi"), kind="conv_transpose"),  # transpose_kernel=True
    _form("embedding", _weight("embedding", "oi")),
    _norm("scale", "bias", "mean", "var"),
    _attention("query key value out", _TO_HEADS, _FROM_HEADS),
    _form(
        "rnn",
        *_rnn("i.kernel", "h.kernel", "i.bias", "io"),
        *_rnn("dense_i.kernel", "dense_h.kernel", "dense_i.bias", "io"),
    ),
    _form(
        "lstm",
        *_flax_gates("ifgo"),
        Leaf("if_.kernel", "x.f", "io"),
        *(Leaf(f"h{gate}.bias", _gates("bx.*+bh.*", gate)) for gate in "ifgo"),
        *_lstm("dense_i.kernel", "dense_h.kernel", "dense_h.bias", "io"),
    ),
    _form(
        "gru",
        *_flax_gates("rzn"),
        *(Leaf(f"i{gate}.bias", _gates("bx.*+bh.*", gate)) for gate in "rz"),
        Leaf("in.bias", "bx.n"),
        Leaf("hn.bias", "bh.n"),
        *_gru("dense_i.kernel", "dense_h.kernel", "dense_i.bias", "io"),
    ),
]

# Haiku's GRU resets the state before its matrix product, so no other framework's weights suit it.
_HAIKU = [
    _LINEAR_HAIKU,
    _affine("conv", _weight("w", "kio"), "b", bias_axes=""),
    _affine("conv_transpose", _weight("w", "koi", flipped=True), "b", bias_axes=""),
    _form("embedding", _weight("embeddings", "oi")),
    _norm(
        "scale",
        "offset",
        "mean_ema.average",
        "var_ema.average",
        special.Duplicate("mean_ema.hidden", "mean"),
        special.Duplicate("var_ema.hidden", "variance"),
        Counter("mean_ema.counter", value=MANY_STEPS),
        Counter("var_ema.counter", value=MANY_STEPS),
    ),
    _attention("query key value linear", _LINEAR_HAIKU, _LINEAR_HAIKU),
    _form(
        "lstm",
        special.JointMatrix("linear.w", _gates("x.* h.*", "igfo"), "io"),
        special.LoweredForgetBias("linear.b", _gates("bx.*+bh.*", "igfo")),
    ),
]

_EQUINOX = [
    _LINEAR_OI,
    _affine("conv", _weight("weight", "oik"), bias_axes="o1"),
    _affine("conv_transpose", _weight("weight", "oik", flipped=True), bias_axes="o1"),
    _EMBEDDING,
    _norm(
        "weight",
        "bias",
        "ema_state_index.0",
        "ema_state_index.1",
        Counter("ema_first_time_index", value=False),
        special.BiasedAverage("batch_state_index.0", "mean"),
        special.BiasedAverage("batch_state_index.1", "variance"),
        Counter("batch_counter", value=MANY_STEPS),
    ),
    _attention("query_proj key_proj value_proj output_proj", _LINEAR_OI, _LINEAR_OI),
    _form("lstm", *_lstm("weight_ih", "weight_hh", "bias", "oi")),
    _form("gru", *_gru("weight_ih", "weight_hh", "bias", "oi"), Leaf("bias_n", "bh.n")),
]

_KERAS = [
    _LINEAR_IO,
    _TO_HEADS,
    _FROM_HEADS,
    _CONV_KIO,
    _affine("depthwise_conv", special.Depthwise("kernel", "weight", "kio"), kind="conv"),
    _affine("conv_transpose", _weight("kernel", "koi")),
    _form("embedding", _weight("embeddings", "oi")),
    _norm("gamma", "beta", "moving_mean", "moving_variance", Leaf("scale", "scale")),
    _attention("query_dense key_dense value_dense output_dense", _TO_HEADS, _FROM_HEADS),
    _form("rnn", *_rnn("kernel", "recurrent_kernel", "bias", "io")),
    _form("lstm", *_lstm("kernel", "recurrent_kernel", "bias", "io")),
    _form(
        "gru",
        *_matrices("kernel", "recurrent_kernel", "zrn", "io"),
        special.TwoRows("bias", f"{_gates('bx.*', 'zrn')} {_gates('bh.*', 'zrn')}"),
    ),
]

_LINEAR_BURN = _affine("linear", _weight("weight", "io"))
_BURN = [
    _LINEAR_BURN,
    _CONV_OIK,
    _CONV_TRANSPOSE_TORCH,
    _EMBEDDING,
    _norm("gamma", "beta", "running_mean", "running_var"),
    _attention("query key value output", _LINEAR_BURN, _LINEAR_BURN),
]

CONVENTIONS = {
    "torch": Convention(_TORCH),
    "mlx": Convention(_MLX),
    "nnx": Convention(_FLAX),
    "linen": Convention(_FLAX, collections=("params", "batch_stats")),
    "haiku": Convention(_HAIKU, collections=("params", "state", "0", "1")),
    "equinox": Convention(_EQUINOX),
    "keras": Convention(_KERAS),
    "burn": Convention(_BURN),
}
