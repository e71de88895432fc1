version: 1
description: Whisper from transformers to mlx-whisper.
convention: mlx
strip: [model.]
uniform: [i, j]
rules:
  - from: encoder.conv{1,2}.{weight,bias}
    to: encoder.conv{1,2}.{weight,bias}
    ops: [rearrange: {pattern: out in time -> out time in, only: [0, 2]}]
  - drop: encoder.embed_positions.weight  # Fixed sinusoids, which the model computes.
  - {from: "decoder.embed_{tokens,positions}.weight", to: "decoder.{token_embedding.weight,positional_embedding}"}

  - from: encoder.layers.{i}.self_attn.{q,k,v,out}_proj.weight
    to: encoder.blocks.{i}.attn.{query,key,value,out}.weight
  - from: encoder.layers.{i}.self_attn.{q,v,out}_proj.bias
    to: encoder.blocks.{i}.attn.{query,value,out}.bias
  - from: encoder.layers.{i}.{fc1,fc2,self_attn_layer_norm,final_layer_norm}.{weight,bias}
    to: encoder.blocks.{i}.{mlp1,mlp2,attn_ln,mlp_ln}.{weight,bias}

  - from: decoder.layers.{j}.{self,encoder}_attn.{q,k,v,out}_proj.weight
    to: decoder.blocks.{j}.{attn,cross_attn}.{query,key,value,out}.weight
  - from: decoder.layers.{j}.{self,encoder}_attn.{q,v,out}_proj.bias
    to: decoder.blocks.{j}.{attn,cross_attn}.{query,value,out}.bias
  - from: decoder.layers.{j}.{fc1,fc2,self_attn_layer_norm,encoder_attn_layer_norm,final_layer_norm}.{weight,bias}
    to: decoder.blocks.{j}.{mlp1,mlp2,attn_ln,cross_attn_ln,mlp_ln}.{weight,bias}

  - {from: "{encoder,decoder}.layer_norm.{weight,bias}", to: "{encoder.ln_post,decoder.ln}.{weight,bias}"}
  - {drop: proj_out.weight, same_as: decoder.embed_tokens.weight, optional: true}
  - leave: alignment_heads
