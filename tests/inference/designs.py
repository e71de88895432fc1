"""One small transformer, written in many ways. Built from the same values, any two compute the same function."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

WIDTH, HEADS, HEAD, HIDDEN, VOCABULARY, LENGTH = 16, 2, 8, 24, 19, 7
TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2, 6], [5, 8, 17, 7, 12, 0, 11]])


@dataclass(frozen=True)
class Architecture:
    """What two models must share."""

    depth: int = 2
    kv_heads: int = HEADS
    rotary: bool = False
    rotated: int = HEAD
    """How much of each head rotates."""
    head_norms: bool = False
    gated: bool = False
    biases: bool = True
    layer_scale: bool = False
    tied: bool = False
    seed: int = 0


@dataclass(frozen=True)
class Style:
    """What they need not."""

    attention: tuple[str, ...] = ("q", "k", "v")
    """The projections in the order of their calls; several letters make a fused one."""
    by_head: bool = False
    """Whether a fused projection is interleaved per head."""
    feed_forward: tuple[str, ...] = ("g", "u")
    neighbours: bool = False
    """Whether rotary pairs are neighbours, not halves."""
    linear: str = "module"
    """Or "transposed", a hand-written module with [in, out]; or "raw", parameters of the parent."""
    gain_less_one: bool = False
    names: int | None = None
    """A seed for meaningless names and shuffled declarations."""


architectures = st.builds(
    Architecture,
    depth=st.integers(1, 3),
    kv_heads=st.sampled_from([HEADS, 1]),
    **dict.fromkeys(("rotary", "head_norms", "gated", "biases", "layer_scale", "tied"), st.booleans()),
    seed=st.integers(0, 99),
)
_ORDERS = ["q k v", "v q k", "k v q", "qkv", "kvq", "vkq", "q kv", "kv q"]
styles = st.builds(
    Style,
    attention=st.sampled_from([tuple(order.split()) for order in _ORDERS]),
    by_head=st.booleans(),
    feed_forward=st.sampled_from([("g", "u"), ("u", "g"), ("gu",), ("ug",)]),
    neighbours=st.booleans(),
    linear=st.sampled_from(["module", "module", "transposed", "raw"]),
    gain_less_one=st.sampled_from([False, False, False, True]),
    names=st.none() | st.integers(0, 99),
)


class Values:
    """Random values by meaning. They are multiples of 1/256, so that adding and taking away 1 is exact."""

    def __init__(self, seed, prefix=""):
        self.seed, self.prefix = seed, prefix

    def __call__(self, meaning, *shape, mean=0.0):
        generator = torch.Generator().manual_seed(random.Random(f"{self.seed}{self.prefix}{meaning}").getrandbits(32))
        scale = shape[-1] ** -0.5 if len(shape) > 1 else 0.25
        return torch.round((mean + scale * torch.randn(shape, generator=generator)) * 256) / 256


class Named(nn.Module):
    """Registers its members under their own names, or under meaningless ones in any order."""

    def declare(self, style, **members):
        order = list(members)
        if style.names is not None:
            random.Random(style.names).shuffle(order)
        self.names = {name: self._name(name, style) for name in order}
        for name in order:
            member = members[name]
            setattr(self, self.names[name], nn.Parameter(member) if torch.is_tensor(member) else member)

    def _name(self, name, style):
        return name if style.names is None else "".join(random.Random(f"{name}{style.names}").choices("bcdjnrxz", k=7))

    def __getitem__(self, name):
        return getattr(self, self.names[name])

    def project(self, name, x):
        if name in self.names:
            return self[name](x)
        y = x @ self[f"w_{name}"]
        return y + self[f"b_{name}"] if f"b_{name}" in self.names else y


class Transposed(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight = nn.Parameter(weight.T.contiguous())
        self.bias = None if bias is None else nn.Parameter(bias)

    def forward(self, x):
        return x @ self.weight if self.bias is None else x @ self.weight + self.bias


def linear(name, weight, bias, style):
    """The members that make one projection."""
    if style.linear == "raw":
        return {f"w_{name}": weight.T.contiguous()} | ({} if bias is None else {f"b_{name}": bias})
    if style.linear == "transposed":
        return {name: Transposed(weight, bias)}
    layer = nn.Linear(*weight.T.shape, bias=bias is not None)
    layer.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return {name: layer}


class Norm(nn.Module):
    def __init__(self, gain, style):
        super().__init__()
        self.offset = int(style.gain_less_one)
        self.weight = nn.Parameter(gain - self.offset)

    def forward(self, x):
        return F.rms_norm(x, x.shape[-1:], eps=1e-6) * (self.weight + self.offset)


class Attention(Named):
    def __init__(self, architecture, style, values):
        super().__init__()
        self.architecture, self.style = architecture, style
        self.widths = {"q": WIDTH, "k": architecture.kv_heads * HEAD, "v": architecture.kv_heads * HEAD}
        self.groups = architecture.kv_heads if style.by_head else 1
        bias = architecture.biases
        members = linear("o", values("o", WIDTH, WIDTH), values("bo", WIDTH) if bias else None, style)
        for name in style.attention:
            weight = self.fused({piece: values(piece, self.widths[piece], WIDTH) for piece in name})
            biases = self.fused({piece: values(f"b{piece}", self.widths[piece]) for piece in name})
            members |= linear(name, weight, biases if bias else None, style)
        for piece in "qk" if architecture.head_norms else "":
            members[f"{piece}_norm"] = Norm(self.paired(values(f"n{piece}", HEAD, mean=1)), style)
        self.declare(style, **members)

    def paired(self, rows):
        if not (self.architecture.rotary and self.style.neighbours):
            return rows
        rotated = self.architecture.rotated
        order = [*torch.arange(rotated).reshape(2, -1).T.flatten().tolist(), *range(rotated, HEAD)]
        return rows.unflatten(0, (-1, HEAD))[:, order].flatten(0, 1)

    def fused(self, pieces):
        rows = [self.paired(piece) if name in "qk" else piece for name, piece in pieces.items()]
        return torch.cat([piece.unflatten(0, (self.groups, -1)) for piece in rows], dim=1).flatten(0, 1)

    def rotate(self, x):
        x, rest = x.tensor_split([self.architecture.rotated], -1)
        angles = torch.arange(x.shape[-2])[:, None] * 3.0 ** -torch.arange(x.shape[-1] // 2)
        first, second = (x[..., ::2], x[..., 1::2]) if self.style.neighbours else x.chunk(2, dim=-1)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin(), rest], -1
        )

    def forward(self, x):
        heads = {}
        for name in self.style.attention:
            grouped = self.project(name, x).unflatten(-1, (self.groups, -1))
            pieces = grouped.split([self.widths[piece] // self.groups for piece in name], dim=-1)
            for piece, y in zip(name, pieces, strict=True):
                heads[piece] = y.flatten(-2).unflatten(-1, (-1, HEAD)).transpose(1, 2)
        for piece in "qk":
            heads[piece] = self[f"{piece}_norm"](heads[piece]) if self.architecture.head_norms else heads[piece]
            heads[piece] = self.rotate(heads[piece]) if self.architecture.rotary else heads[piece]
        mixed = F.scaled_dot_product_attention(*map(heads.get, "qkv"), is_causal=True, enable_gqa=True)
        return self.project("o", mixed.transpose(1, 2).flatten(2))


class FeedForward(Named):
    def __init__(self, architecture, style, values):
        super().__init__()
        self.inner = style.feed_forward if architecture.gated else ("g",)
        bias = architecture.biases
        members = linear("down", values("down", WIDTH, HIDDEN), values("bdown", WIDTH) if bias else None, style)
        for name in self.inner:
            weight = torch.cat([values(piece, HIDDEN, WIDTH) for piece in name])
            biases = torch.cat([values(f"b{piece}", HIDDEN) for piece in name])
            members |= linear(f"{name}_in", weight, biases if bias else None, style)
        self.declare(style, **members)

    def forward(self, x):
        pieces = {}
        for name in self.inner:
            pieces |= zip(name, self.project(f"{name}_in", x).chunk(len(name), dim=-1), strict=True)
        return self.project("down", F.silu(pieces["g"]) * pieces.get("u", 1))


class Block(Named):
    def __init__(self, architecture, style, values):
        super().__init__()
        scales = ("attn_gain", "mlp_gain") if architecture.layer_scale else ()
        self.declare(
            style,
            attn_norm=Norm(values("n1", WIDTH, mean=1), style),
            attn=Attention(architecture, style, values),
            mlp_norm=Norm(values("n2", WIDTH, mean=1), style),
            mlp=FeedForward(architecture, style, values),
            **{name: values(name, WIDTH, mean=1) for name in scales},
        )

    def forward(self, x):
        for name in ("attn", "mlp"):
            scale = self[f"{name}_gain"] if f"{name}_gain" in self.names else 1
            x = x + scale * self[name](self[f"{name}_norm"](x))
        return x


class Model(Named):
    def __init__(self, architecture, style, seed):
        super().__init__()
        values = Values(seed)
        embed = nn.Embedding.from_pretrained(4 * values("embed", VOCABULARY, WIDTH))
        head = linear("head", values("head", VOCABULARY, WIDTH), None, Style())["head"]
        if architecture.tied:
            head.weight = embed.weight
        blocks = nn.ModuleList(Block(architecture, style, Values(seed, str(i))) for i in range(architecture.depth))
        positions = {} if architecture.rotary else {"positions": values("positions", LENGTH, WIDTH)}
        norm = Norm(values("norm", WIDTH, mean=1), style)
        self.declare(style, embed=embed, blocks=blocks, norm=norm, head=head, **positions)

    def forward(self, tokens):
        x = self["embed"](tokens)
        x = x + self["positions"][: tokens.shape[1]] if "positions" in self.names else x
        for block in self["blocks"]:
            x = block(x)
        return self["head"](self["norm"](x))


def trained(architecture, style):
    return Model(architecture, style, architecture.seed)


def fresh(architecture, style):
    return Model(architecture, style, -1)


@torch.no_grad()
def run(model):
    return model(TOKENS)


def differing(model, expected):
    """The names of the tensors that are not bit-equal."""
    wanted = expected.state_dict()
    return [name for name, tensor in model.state_dict().items() if not torch.equal(tensor, wanted[name])]
