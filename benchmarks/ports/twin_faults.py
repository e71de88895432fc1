"""Faults for mlx-lm's models, drawn from one list by the names of settings and the shapes of weights."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

# For a setting's name: the cause, and the wrong value.
_SETTINGS: dict[str, tuple[str | None, Callable[[Any], Any]]] = {
    "eps": ("epsilon", lambda eps: 1e-6 if eps > 2e-6 else 1e-5),
    "traditional": ("rope_pairing", lambda interleaved: not interleaved),
    "base": ("rope_base", lambda base: 50 * base),
    "scale": ("attention_scale", lambda scale: scale**2),
    "top_k": (None, lambda count: count + 1),
    "num_experts_per_tok": (None, lambda count: count + 1),
    "norm_topk_prob": (None, lambda is_on: not is_on),
    "attn_logit_soft_capping": (None, lambda cap: 1e4),
    "final_logit_softcapping": (None, lambda cap: 1e4),
    "residual_multiplier": (None, lambda factor: 0.9 * factor),
}


@dataclass(frozen=True)
class Mistake:
    name: str
    path: str
    kind: str | None
    """The `kind` that a right cause has; None where there is no word for it."""
    make: Callable[[Any], None]

    def made_in(self, port: Any) -> Any:
        faulty = copy.deepcopy(port)
        self.make(faulty)
        return faulty


def mistakes(port: Any, count: int, seed: str) -> list[Mistake]:
    """Some of the mistakes that can be made in a port, half of them in its code."""
    draw = random.Random(seed)
    chosen = []
    for options in (list(_in_code(port)), list(_in_weights(port))):
        draw.shuffle(options)
        chosen += list({mistake.name: mistake for mistake in options}.values())[: count // 2]
    return chosen


def _in_code(port: Any) -> Iterator[Mistake]:
    for path, module in sorted(port.named_modules(), key=lambda named: named[0]):
        for name in sorted(_SETTINGS.keys() & vars(module).keys()):
            kind, change = _SETTINGS[name]
            if vars(module)[name] is not None and (name != "scale" or "rope" not in type(module).__name__.lower()):
                yield Mistake(name, path, kind, _setting(path, name, change(vars(module)[name])))


def _setting(path: str, name: str, value: Any) -> Callable[[Any], None]:
    return lambda port: setattr(dict(port.named_modules())[path], name, value)


def _in_weights(port: Any) -> Iterator[Mistake]:
    weights = dict(sorted(tree_flatten(port.parameters())))

    def mistake(label: str, kind: str, changes: dict[str, Any]) -> Mistake:
        path = next(iter(changes)).rpartition(".")[0]
        return Mistake(label, path, kind, lambda port: port.load_weights(list(changes.items()), strict=False))

    for name, weight in weights.items():
        is_table = "embed" in name or name.endswith(("wte.weight", "wpe.weight"))
        if weight.ndim == 1:
            fresh = mx.ones_like(weight) if name.endswith("weight") else mx.zeros_like(weight)
            yield mistake("vector never loaded", "never_loaded", {name: fresh})
        elif weight.ndim == 2 and not is_table:
            fresh = mx.random.uniform(-0.1, 0.1, weight.shape, key=mx.random.key(0))
            yield mistake("matrix never loaded", "never_loaded", {name: fresh})
            kind = "transposed" if weight.shape[0] == weight.shape[1] else "reshaped"
            yield mistake(kind, kind, {name: weight.T.reshape(weight.shape)})
        elif "conv" in name:
            yield mistake("flipped kernel", "flipped", {name: weight[:, ::-1]})
        elif weight.ndim == 3:
            yield mistake("experts in another order", "swapped", {name: weight[::-1]})
        for label, old, new in (("layers", ".0.", ".1."), ("keys", "k_proj", "v_proj"), ("gate", "gate_p", "up_p")):
            other = name.replace(old, new)
            if other != name and other in weights and weights[other].shape == weight.shape:
                yield mistake(f"swapped {label}", "swapped", {name: weights[other], other: weight})
