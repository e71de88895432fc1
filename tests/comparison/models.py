"""Small torch models with switches for mistakes, and helpers to compare them."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import weightport as wp


def randomized(model, seed=0):
    """The model in evaluation mode, with values of its own in every tensor."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5, generator=generator)
        elif name.endswith(("bias", "mean")):
            tensor.normal_(0, 0.2, generator=generator)
        elif tensor.is_floating_point():
            tensor.uniform_(0.6, 1.4, generator=generator)
    return model.eval()


def noise(*shape, seed=1):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def compare(reference, port, *inputs, port_inputs=None, **options):
    def trace(model, arguments):
        dtype = next(model.parameters()).dtype
        cast = [x.to(dtype) if x.is_floating_point() else x for x in arguments]
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(0)
            return wp.trace(model, lambda model: model(*cast), **options)

    return wp.compare(trace(reference, inputs), trace(port, port_inputs or inputs))


def verdict(comparison):
    first = comparison.first
    return first and (first.path, first.cause and first.cause.kind)


def edited(model, edit):
    model = copy.deepcopy(model)
    with torch.no_grad():
        edit(model)
    return model


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Wrapped(nn.Module):
    """A module with some code around its call."""

    def __init__(self, inner, code):
        super().__init__()
        self.inner, self.code = inner, code

    def forward(self, x):
        return self.code(self.inner, x)


def attend(q, k, v, heads=4, scale=None, keep=None):
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    mask = None if keep is None else keep[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).flatten(2)


class Encoder(nn.Module):
    """A reference that is built from torch's own transformer layers."""

    def __init__(self, batch_first=True):
        super().__init__()
        self.batch_first = batch_first
        self.embed = nn.Embedding(50, 16)
        layer = nn.TransformerEncoderLayer(16, 4, 40, activation="gelu", batch_first=batch_first, norm_first=True)
        self.body = nn.TransformerEncoder(layer, 3, nn.LayerNorm(16), enable_nested_tensor=False)
        self.head = nn.Linear(16, 3)

    def forward(self, ids, keep):
        x = self.embed(ids if self.batch_first else ids.T)
        x = self.body(x, src_key_padding_mask=~keep)
        return self.head(x[:, 0] if self.batch_first else x[0])


class Attention(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.scale, self.heads, self.masks = None, 4, True
        self.q, self.k, self.v, self.o = (nn.Linear(16, 16) for _ in range(4))
        parts = zip(source.in_proj_weight.chunk(3), source.in_proj_bias.chunk(3), strict=True)
        for linear, (weight, bias) in zip((self.q, self.k, self.v), parts, strict=True):
            linear.load_state_dict({"weight": weight, "bias": bias})
        self.o.load_state_dict(source.out_proj.state_dict())

    def forward(self, x, keep):
        return self.o(attend(self.q(x), self.k(x), self.v(x), self.heads, self.scale, keep if self.masks else None))


class RawAttention(nn.Module):
    """The same with bare matrices, so that a trace shows nothing of its inside."""

    def __init__(self, source):
        super().__init__()
        self.scale, self.heads, self.masks = None, 4, True
        modular = Attention(source)
        for name in "qkvo":
            setattr(self, f"w{name}", nn.Parameter(getattr(modular, name).weight.T.clone()))
            setattr(self, f"b{name}", getattr(modular, name).bias)

    def forward(self, x, keep):
        q, k, v = x @ self.wq + self.bq, x @ self.wk + self.bk, x @ self.wv + self.bv
        return attend(q, k, v, self.heads, self.scale, keep if self.masks else None) @ self.wo + self.bo


class Block(nn.Module):
    def __init__(self, source, attention):
        super().__init__()
        self.approximate, self.residual, self.passes_mask = "none", 1, True
        self.attn = attention(source.self_attn)
        self.n1, self.n2, self.up, self.down = copy.deepcopy(
            [source.norm1, source.norm2, source.linear1, source.linear2]
        )

    def forward(self, x, keep):
        x = x + self.attn(self.n1(x), keep if self.passes_mask else None)
        return self.residual * x + self.down(F.gelu(self.up(self.n2(x)), approximate=self.approximate))


class EncoderPort(nn.Module):
    def __init__(self, source, attention=Attention):
        super().__init__()
        self.tokens, self.last, self.out = copy.deepcopy([source.embed, source.body.norm, source.head])
        self.blocks = nn.ModuleList(Block(layer, attention) for layer in source.body.layers)
        self.eval()

    def forward(self, ids, keep):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, keep)
        return self.out(self.last(x[:, 0]))


def text():
    ids = torch.randint(50, (2, 7), generator=torch.Generator().manual_seed(2))
    return ids, torch.arange(7) < torch.tensor([[7], [4]])


def convnet():
    return randomized(
        nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1),
            nn.Conv2d(8, 8, 3, padding=1, groups=8),
            nn.GroupNorm(2, 8),
            nn.SiLU(),
            nn.ConvTranspose2d(8, 6, 3, stride=2),
            nn.AvgPool2d(3, 2, 1),
            nn.Flatten(),
            nn.Linear(150, 10),
        )
    )
