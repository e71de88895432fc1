"""What a framework's built-in layers do, under names common to all frameworks."""

import re
from functools import lru_cache
from typing import Any

_LIBRARIES = ("torch", "mlx", "flax", "haiku", "equinox", "keras")
_KINDS = {
    "linear": r"Linear|Dense|LinearGeneral|DenseGeneral|EinsumDense",
    "bilinear": r"Bilinear",
    "conv": r"Conv([123N][dD])?",
    "depthwise_conv": r"DepthwiseConv[123]D",
    "conv_transpose": r"ConvTranspose([123]d)?|Conv[123N]DTranspose",
    "embedding": r"Embed|Embedding|EmbeddingBag",
    "layer_norm": r"LayerNorm|LayerNormalization",
    "rms_norm": r"RMSNorm|RMSNormalization",
    "group_norm": r"GroupNorm|GroupNormalization",
    "instance_norm": r"InstanceNorm([123]d)?",
    "batch_norm": r"(Sync)?BatchNorm([123]d)?|BatchNormalization",
    "attention": r"Multi[hH]ead(DotProduct)?Attention",
    "rnn": r"(torch|mlx)\.RNN(Cell)?|SimpleCell|SimpleRNN(Cell)?",  # Elsewhere `RNN` runs any cell.
    "lstm": r"(Optimized)?LSTM(Cell)?",
    "gru": r"GRU(Cell)?",
    "dropout": r"Dropout([123]d)?",
}


def kind(module: Any) -> str | None:
    """Such as "linear" or "conv_transpose", if the module is a built-in layer or inherits from one."""
    cls: type = type(module)
    return _kind_of_class(cls)


@lru_cache(maxsize=1024)
def _kind_of_class(cls: type) -> str | None:
    bases = ((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)
    names = [text for library, name in bases if library in _LIBRARIES for text in (name, f"{library}.{name}")]
    return next((kind for name in names for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None)
