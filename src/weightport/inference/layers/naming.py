"""What names say: the role of a tensor in its layer, and how alike two layers' names are."""

import re
from functools import lru_cache
from typing import Literal

Role = Literal["weight", "bias", "mean", "variance", "length"]

# Each ending is taken off a tensor's name to leave its layer's. "length" is the g of a weight norm.
_ENDINGS: dict[Role, str] = {
    "length": r"parametrizations\.weight\.original0|weight_g",
    "mean": r"(running_|moving_)?mean|\w*state_index\.0(\.0)?|~/mean_ema\.average",
    "variance": r"(running_|moving_)?var(iance)?|\w*state_index\.(1|0\.1)|~/var_ema\.average",
    "weight": r"parametrizations\.weight\.original1|weight(_v|s)?|kernel|w|embeddings?|table|scale|gamma|gain|g",
    "bias": r"bias|b|beta|offset|shift",
}
_ENDING = re.compile(
    r"(?P<layer>.*?)(^|[./_])(" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ENDINGS.items()) + ")",
    re.IGNORECASE | re.DOTALL,
)
_BEGINNING = re.compile(r"(?P<path>(.*[./])?)((?P<weight>weight|w)|bias|b)_(?P<rest>\w+)", re.IGNORECASE | re.DOTALL)

_SYNONYMS = {
    "query": "q wq queries",
    "key": "k wk keys",
    "value": "v wv values",
    "query key value": "qkv wqkv",
    "key value": "kv wkv",
    "out": "o wo output outputs merge",
    "attention": "attn att attns mha sa selfattn selfattention mixer",
    "cross": "xattn",
    "feedforward": "mlp ffn ff ffw ffs intermediate",
    "up": "expand widen",
    "down": "contract narrow reduce",
    "norm": "ln layernorm rmsnorm rms bn batchnorm gn groupnorm normalization norms",
    "embedding": "embed embeddings emb embedder embeds shared",
    "token embedding": "wte vocab",
    "position embedding": "wpe",
    "token": "tok tokens word words",
    "position": "pos positions positional pe",
    "relative": "rel",
    "type": "segment segments",
    "class": "cls",
    "encoder": "enc audio src source",
    "decoder": "dec tgt target",
    "vision": "visual image img",
    "convolution": "conv convs",
    "head": "classifier logits scores unembed readout lm",
    "pool": "pooler pooled pooling",
    "skip": "shortcut downsample residual",
    "pre": "before",
    "post": "after",
    "final": "last f",
    "reverse": "backward bwd",
    "": "model module params layer layers block blocks h proj projection dense linear lin fc to net transformer self "
    "weight kernel w c stack",
}
_MEANINGS = {word: tuple(meaning.split()) for meaning, words in _SYNONYMS.items() for word in words.split()}
# Phrases that mean something else than their words do.
_PHRASES = {
    r"post (attention|attn) (layer ?)?norm|(layer ?)?norm after": "feedforward norm",
    r"input (layer ?)?norm|(layer ?)?norm before": "attention norm",
    r"encoder attn|enc dec attention|crossattention": "cross attention",
    r"feed forward|dense relu dense": "feedforward",
    r"(attn|attention) in proj|c attn": "attention qkv",
}
_TOKEN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
NUMBER = re.compile(r"(?<![0-9])[0-9]{1,9}(?![0-9])")


def split_role(name: str) -> tuple[str, Role | None]:
    """The name of a tensor's layer, and the tensor's role there if its name tells.

    >>> split_role("attn.in_proj_bias"), split_role("bn.running_var"), split_role("cls_token")
    (('attn.in_proj', 'bias'), ('bn', 'variance'), ('cls_token', None))
    """
    if ending := _ENDING.fullmatch(name):
        return ending["layer"], next(role for role in _ENDINGS if ending[role])
    if beginning := _BEGINNING.fullmatch(name):
        return beginning["path"] + beginning["rest"], "weight" if beginning["weight"] else "bias"
    return name, None


def parent_of(name: str) -> str:
    return name[: max(name.rfind("."), name.rfind("/"), 0)]


def unnumbered(name: str) -> str:
    return NUMBER.sub("#", name)


def meanings(name: str) -> frozenset[str]:
    """The words of a name, with synonyms made one and filler left out.

    >>> sorted(meanings("model.layers.3.self_attn.q_proj")), sorted(meanings("blocks.3.mha.wq"))
    (['attention', 'query'], ['attention', 'query'])
    """
    return _meanings(unnumbered(name))


@lru_cache(maxsize=65536)
def _meanings(name: str) -> frozenset[str]:
    text = " ".join(_TOKEN.findall(name)).lower()
    for phrase, meaning in _PHRASES.items():
        text = re.sub(rf"\b({phrase})\b", meaning, text)
    return frozenset(meaning for word in text.split() for meaning in _MEANINGS.get(word, (word,)))


def likeness(first: frozenset[str], second: frozenset[str]) -> float:
    """From 0 to 1: the share of their words that two names have in common."""
    return len(first & second) / (len(first | second) or 1)
