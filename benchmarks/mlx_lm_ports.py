"""Ports that others wrote: mlx-lm's models beside their twins in transformers, tiny and with random weights.

Faults are drawn from one list for all of them, by the names of settings and the shapes of weights.
"""

import copy
import random
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm.utils import load_model

from benchmarks.ports.reference import randomize

GROUPS = {
    "development": (
        "cohere", "cohere2", "deepseek_v3", "dots1", "ernie4_5", "exaone4", "falcon_h1", "gemma2", "glm4", "glm4_moe",
        "gpt_bigcode", "gpt_neox", "gptj", "granite", "granitemoe", "hunyuan_v1_dense", "lfm2", "mamba", "mixtral",
        "nemotron", "olmo2", "olmoe", "phi", "phi3", "qwen2_moe", "qwen3", "smollm3", "stablelm", "starcoder2",
    ),
    "held-out": (
        "falcon_mamba", "glm", "glm4_moe_lite", "helium", "llama", "mistral", "phimoe", "qwen2", "qwen3_moe",
        "seed_oss",
    ),
}  # fmt: skip
_TINY = {
    "vocab_size": 96, "hidden_size": 48, "n_embd": 48, "d_model": 48, "intermediate_size": 80, "ffn_hidden_size": 80,
    "num_hidden_layers": 2, "n_layer": 2, "n_layers": 2, "num_attention_heads": 4, "n_head": 4, "n_heads": 4,
    "num_key_value_heads": 2, "head_dim": 12, "rotary_dim": 8, "max_position_embeddings": 64, "n_positions": 64,
    "sliding_window": 5, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "num_experts": 6, "num_local_experts": 6, "n_routed_experts": 6, "moe_num_experts": 6, "num_experts_per_tok": 2,
    "moe_k": 2, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 28, "n_group": 1, "topk_group": 1,
    "n_shared_experts": 1, "first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 12, "v_head_dim": 12, "state_size": 8, "time_step_rank": 4, "query_pre_attn_scalar": 20,
    "attn_logit_softcapping": 5.0, "final_logit_softcapping": 3.0, "mamba_d_state": 8,
}  # fmt: skip
_LATENT = {"num_key_value_heads": 4, "head_dim": 8}
# What a model needs beside those, at times because mlx-lm's ignores a setting, such as the window or the kind of GELU.
_OWN: dict[str, dict[str, Any]] = {
    "deepseek_v3": _LATENT,
    "glm4_moe_lite": _LATENT | {"rms_norm_eps": 1e-6},
    "gemma2": {"sliding_window": 32},
    "cohere2": {"sliding_window_pattern": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "exaone4": {"sliding_window_pattern": "LG", "layer_types": ["sliding_attention", "full_attention"]},
    "mamba": {"intermediate_size": 96},
    "falcon_h1": {"mamba_n_heads": 8, "mamba_d_head": 12, "mamba_chunk_size": 8, "mamba_d_ssm": 96},
    "lfm2": {"full_attn_idxs": [1], "block_dim": 48, "block_ff_dim": 80, "block_auto_adjust_ff_dim": False},
    "mixtral": {"sliding_window": None},
    "starcoder2": {"sliding_window": None, "hidden_act": "gelu"},
    "phi3": {"sliding_window": None},
    "gpt_bigcode": {"n_inner": 80, "activation_function": "gelu"},
    "phimoe": {"attention_bias": True, "lm_head_bias": True, "sliding_window": None},
    "glm": {"partial_rotary_factor": 1.0},
    "mistral": {"sliding_window": None},
    "stablelm": {"partial_rotary_factor": 0.5},
    "gpt_neox": {"rotary_pct": 0.5, "intermediate_size": 192, "hidden_act": "gelu_new"},
}
_IDS = np.random.default_rng(0).integers(5, 90, (2, 11))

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


@dataclass(frozen=True)
class Twins:
    reference: Any
    port: Any

    @classmethod
    def of(cls, model_type: str) -> "Twins":
        defaults = transformers.AutoConfig.for_model(model_type)
        settings = {key: value for key, value in _TINY.items() if hasattr(defaults, key)} | _OWN.get(model_type, {})
        config = transformers.AutoConfig.for_model(model_type, **settings)
        torch.manual_seed(0)
        reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        randomize(reference)
        for weight in reference.parameters():
            if weight.ndim == 3 and len(weight) == _TINY["num_experts"]:
                weight.data *= weight.shape[1] ** 0.5  # Each expert is a matrix of its own.
        with tempfile.TemporaryDirectory() as folder:
            reference.save_pretrained(folder)
            return cls(reference, load_model(Path(folder), model_config=_older_spelling(config))[0])

    def run_reference(self, model: Any) -> Any:
        with torch.no_grad():
            return model(torch.tensor(_IDS), use_cache=False).logits

    def run(self, model: Any) -> Any:
        return model(mx.array(_IDS))

    def mistakes(self, count: int) -> list[Mistake]:
        """Some of the mistakes that can be made in this port, half of them in its code."""
        draw = random.Random(self.reference.config.model_type)
        chosen = []
        for options in (list(_in_code(self.port)), list(_in_weights(self.port))):
            draw.shuffle(options)
            chosen += list({mistake.name: mistake for mistake in options}.values())[: count // 2]
        return chosen

    def with_mistake(self, mistake: Mistake) -> Any:
        port = copy.deepcopy(self.port)
        mistake.make(port)
        return port


def _older_spelling(config: Any) -> dict[str, Any]:
    """mlx-lm reads RoPE's settings where published configs have them."""
    rope = getattr(config, "rope_parameters", None) or {}
    found = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    aliases = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
    found |= {alias: found[key] for alias, key in aliases.items() if key in found}
    found |= {key: getattr(config, key) for key in _TINY if getattr(config, key, None) is not None}
    return {"head_dim": _TINY["head_dim"], "rope_scaling": None} | found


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
