version: 1
description: The Llama family from transformers to Flax kernels, with the layers stacked for `scan`.
convention: linen
uniform: i
rules:
  - {from: model.embed_tokens.weight, to: embed_tokens.embedding}
  - from: model.layers.{i}.{block}.{name}_proj.weight
    to: layers.{block}.{name}_proj.kernel
    ops: [transpose, stack: {over: i}]
  - from: model.layers.{i}.{block}.{name}_proj.bias
    to: layers.{block}.{name}_proj.bias
    ops: [stack: {over: i}]
    optional: true
  - from: model.layers.{i}.{name...}norm.weight
    to: layers.{name...}norm.scale
    ops: [stack: {over: i}]
  - {from: model.norm.weight, to: norm.scale}
  - {from: lm_head.weight, to: lm_head.kernel, ops: [transpose], optional: true}  # Absent if it is tied.
  - {drop: "model.layers.{i}.self_attn.rotary_emb.inv_freq", optional: true}
