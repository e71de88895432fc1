version: 1
description: The Open Sleep Foundation model from PyTorch to burn, as float32.
convention: burn
params:
  lead_wise:
    config: [metadata.lead_wise, lead_wise, model.lead_wise]
    type: int
    default: 1
    choices: [0, 1]
    help: 1 if patches span some of the leads, 0 if they span all
  drop_head: {default: false, help: leave out the head of a fine-tuned model}
strip: [state_dict.]
uniform: i
rules:
  - from: to_patch_embedding.weight
    when: {lead_wise: 1}
    expect: {shape: [null, 1, null, null]}
    to: patch_embed.conv2d.weight
  - from: to_patch_embedding.weight
    when: {lead_wise: 0}
    expect: {ndim: 3}
    to: patch_embed.conv1d.weight
  - {from: lead_emb.weight, when: {lead_wise: 1}, expect: {ndim: 2}}
  - {from: cls_token, expect: {shape: [1, 1, null]}}
  - {from: pos_embedding, expect: {shape: [1, null, null]}}

  - from: block{i}.attn.fn.to_qkv.weight
    to: blocks.{i}.attn.to_qkv.weight
    expect: has('block*.to_out.0.weight') or shape[0] == 3 * shape[1]
    ops: [transpose]
  - from: block{i}.ff.fn.net.{0,3}.{weight,bias}
    to: blocks.{i}.ff.{fc1,fc2}.{weight,bias}
    ops: [transpose: {only: [0, 2]}]
  - from: block{i}.{attn,ff}.norm.{weight,bias}
    to: blocks.{i}.{attn,ff}_norm.inner.{gamma,beta}
    expect: {ndim: 1}
  - from: block{i}.attn.fn.to_qkv.bias
    to: blocks.{i}.attn.to_qkv.bias
    expect: {ndim: 1}
    optional: true
  - from: block{i}.attn.fn.to_out.0.{weight,bias}
    to: blocks.{i}.attn.to_out.{weight,bias}
    ops: [transpose: {only: 0}]
    optional: true  # A single head as wide as the model has no output projection.
  - from: norm.{weight,bias}
    to: norm.inner.{gamma,beta}
    expect: {ndim: 1}
  - {drop: "head.{rest...}", when: drop_head, optional: true}
---
convention: keep
rules:
  - from: "{name...}"
    expect: {dtype: [float32, float16, bfloat16]}
    ops: [cast: float32]
