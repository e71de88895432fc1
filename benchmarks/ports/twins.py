"""Ports that other people wrote: mlx_lm's models beside those of transformers, with small random weights.

The right mapping is the one that mlx_lm applies to the file that transformers saves.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_SIZES = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2}
_GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8}
TWINS: dict[str, dict[str, Any]] = {
    "cohere": {},
    "deepseek_v2": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 4,
        "kv_lora_rank": 12,
        "q_lora_rank": 14,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 6,
        "v_head_dim": 6,
        "moe_intermediate_size": 20,
        "n_routed_experts": 3,
        "n_shared_experts": 1,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
    "gemma2": _GEMMA,
    "gemma3_text": {**_GEMMA, "sliding_window_pattern": 2, "tie_word_embeddings": False},
    "glm4": {"head_dim": 8},
    "gpt_bigcode": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 4,
        "n_inner": 44,
        "n_positions": 64,
        "num_key_value_heads": 1,
        "activation_function": "gelu",
    },
    "gpt_neox": {"num_key_value_heads": 4, "hidden_act": "gelu_pytorch_tanh", "intermediate_size": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"state_size": 4, "intermediate_size": 64, "time_step_rank": 3},
    "mixtral": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "olmo2": {},
    "olmoe": _EXPERTS,
    "phi": {"num_key_value_heads": 4},
    "phi3": {},
    "qwen2_moe": {**_EXPERTS, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 28},
    "qwen3": {"head_dim": 8},
    "stablelm": {"partial_rotary_factor": 0.5},
    "starcoder2": {"hidden_act": "gelu"},
}
_TOKENS = np.array([[3, 14, 15, 9, 26, 5, 35, 8]])


@dataclass(frozen=True)
class Twin:
    reference: Any
    folder: Path
    """Where the reference is saved."""

    @classmethod
    def build(cls, name: str, folder: Path) -> "Twin":
        import torch
        import transformers

        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(name, **_SIZES | TWINS[name])
        reference = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
        for path, parameter in reference.requires_grad_(False).named_parameters():
            if parameter.ndim > 1 and "A_log" not in path:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
            else:
                parameter += 0.2 * torch.randn(parameter.shape)
        reference.save_pretrained(folder)
        return cls(reference, folder)

    def fresh(self) -> Any:
        from mlx_lm.utils import _get_classes

        config = json.loads((self.folder / "config.json").read_text())
        rope = config.get("rope_parameters") or {}
        rope = rope.get("full_attention", rope)
        # mlx_lm reads the keys that earlier versions of transformers wrote.
        older = {
            **dict.fromkeys(("rope_theta", "rotary_emb_base"), rope.get("rope_theta", 10_000)),
            **dict.fromkeys(("rotary_pct", "partial_rotary_factor"), rope.get("partial_rotary_factor")),
            "block_dim": _SIZES["hidden_size"],
            "block_ff_dim": _SIZES["intermediate_size"],
        }
        if "kv_lora_rank" in config:
            older["rope_scaling"] = {"type": "yarn", "factor": 1.0, "mscale_all_dim": 0}
        model, arguments = _get_classes(config)
        return model(arguments.from_dict(older | config))

    def weights(self) -> dict[str, np.ndarray]:
        import mlx.core as mx

        stored = mx.load(str(self.folder / "model.safetensors"))
        return {name: np.array(array) for name, array in getattr(self.fresh(), "sanitize", dict)(stored).items()}

    def run_reference(self, model: Any) -> Any:
        import torch

        return model(torch.tensor(_TOKENS), use_cache=False).logits

    def run(self, model: Any) -> Any:
        import mlx.core as mx

        return model(mx.array(_TOKENS))
