version: 1
description: GPT-2 from transformers, whose Conv1D stores [in, out], to mlx-lm's Linear layers.
convention: mlx
params:
  model_type: {config: model_type, default: gpt2}
strip: [transformer.]
uniform: i
rules:
  - {from: "{wte,wpe}.weight", to: "model.{wte,wpe}.weight"}
  - from: h.{i}.{attn.c_attn,attn.c_proj,mlp.c_fc,mlp.c_proj}.{weight,bias}
    to: model.h.{i}.{attn.c_attn,attn.c_proj,mlp.c_fc,mlp.c_proj}.{weight,bias}
    ops: [transpose: {only: [0, 2, 4, 6]}]
    expect: {model_type: gpt2}
    comment: GPTBigCode has the same names, but stores [out, in].
  - {from: "h.{i}.ln_{1,2}.{weight,bias}", to: "model.h.{i}.ln_{1,2}.{weight,bias}"}
  - {from: "ln_f.{weight,bias}", to: "model.ln_f.{weight,bias}"}
  - {drop: "h.{i}.attn.{bias,masked_bias}", optional: true}  # The causal mask.
  - {drop: lm_head.weight, same_as: wte.weight, optional: true}
