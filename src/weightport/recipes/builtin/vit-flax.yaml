version: 1
description: ViT from transformers to the Flax tree of Google's vision_transformer.
convention: linen
params:
  heads: {config: num_attention_heads, type: int, must_agree: true, help: the number of attention heads}
strip: [vit.]
uniform: i
rules:
  - {from: embeddings.cls_token, to: cls}
  - {from: embeddings.position_embeddings, to: Transformer.posembed_input.pos_embedding}
  - from: embeddings.patch_embeddings.projection.{weight,bias}
    to: embedding.{kernel,bias}
    ops: [rearrange: {pattern: out in h w -> h w in out, only: 0}]

  # Files and live models spell the layers differently, hence {file|model}.
  - from: "{encoder.layer|layers}.{i}.attention.{attention.query|q_proj,attention.key|k_proj,attention.value|v_proj}.weight"
    to: Transformer.encoderblock_{i}.MultiHeadDotProductAttention_1.{query,key,value}.kernel
    ops: [rearrange: (heads d) in -> in heads d]
  - from: "{encoder.layer|layers}.{i}.attention.{attention.query|q_proj,attention.key|k_proj,attention.value|v_proj}.bias"
    to: Transformer.encoderblock_{i}.MultiHeadDotProductAttention_1.{query,key,value}.bias
    ops: [rearrange: (heads d) -> heads d]
  - from: "{encoder.layer|layers}.{i}.attention.{output.dense|o_proj}.{weight,bias}"
    to: Transformer.encoderblock_{i}.MultiHeadDotProductAttention_1.out.{kernel,bias}
    ops: [rearrange: {pattern: out (heads d) -> heads d out, only: 0}]
  - from: "{encoder.layer|layers}.{i}.{intermediate.dense|mlp.fc1,output.dense|mlp.fc2}.{weight,bias}"
    to: Transformer.encoderblock_{i}.MlpBlock_3.Dense_{0,1}.{kernel,bias}
    ops: [transpose: {only: [0, 2]}]
  - from: "{encoder.layer|layers}.{i}.layernorm_{before,after}.{weight,bias}"
    to: Transformer.encoderblock_{i}.LayerNorm_{0,2}.{scale,bias}

  - {from: "layernorm.{weight,bias}", to: "Transformer.encoder_norm.{scale,bias}"}
  - from: pooler.dense.{weight,bias}
    to: pre_logits.{kernel,bias}
    ops: [transpose: {only: 0}]
    optional: true
  - from: classifier.{weight,bias}
    to: head.{kernel,bias}
    ops: [transpose: {only: 0}]
    optional: true
