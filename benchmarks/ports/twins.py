"""Ports that others wrote: mlx-lm's models beside their twins in transformers, tiny and with random weights.

The right mapping is the one that mlx-lm applies to the file that transformers saves.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm.utils import _get_classes, load_model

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
    "deepseek_v2": _LATENT | {"num_hidden_layers": 3},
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


@dataclass(frozen=True)
class Twin:
    reference: Any
    folder: Path
    """Where the reference is saved."""

    @classmethod
    def build(cls, model_type: str, folder: Path) -> "Twin":
        defaults = transformers.AutoConfig.for_model(model_type)
        settings = {key: value for key, value in _TINY.items() if hasattr(defaults, key)} | _OWN.get(model_type, {})
        config = transformers.AutoConfig.for_model(model_type, **settings)
        torch.manual_seed(0)
        reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        randomize(reference)
        for weight in reference.parameters():
            if weight.ndim == 3 and len(weight) == _TINY["num_experts"]:
                weight.data *= weight.shape[1] ** 0.5  # Each expert is a matrix of its own.
        reference.save_pretrained(folder)
        return cls(reference, folder)

    def loaded(self) -> Any:
        return load_model(self.folder, model_config=_older_spelling(self.reference.config))[0]

    def fresh(self) -> Any:
        config = json.loads((self.folder / "config.json").read_text()) | _older_spelling(self.reference.config)
        model, arguments = _get_classes(config)
        return model(arguments.from_dict(config))

    def weights(self) -> dict[str, np.ndarray]:
        return {name: np.array(array) for name, array in tree_flatten(self.loaded().parameters())}

    def run_reference(self, model: Any) -> Any:
        with torch.no_grad():
            return model(torch.tensor(_IDS), use_cache=False).logits

    def run(self, model: Any) -> Any:
        return model(mx.array(_IDS))


def _older_spelling(config: Any) -> dict[str, Any]:
    """mlx-lm reads RoPE's settings where published configs have them."""
    rope = getattr(config, "rope_parameters", None) or {}
    found = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    aliases = {"rotary_emb_base": "rope_theta", "rotary_pct": "partial_rotary_factor"}
    found |= {alias: found[key] for alias, key in aliases.items() if key in found}
    found |= {key: getattr(config, key) for key in _TINY if getattr(config, key, None) is not None}
    if config.model_type == "deepseek_v2":  # It cannot do without a scaling, so it gets one that changes nothing.
        found["rope_scaling"] = {"type": "yarn", "factor": 1.0, "mscale_all_dim": 0}
    return {"head_dim": _TINY["head_dim"], "rope_scaling": None} | found
