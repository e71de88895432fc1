version: 1
description: The Llama family from transformers' layout to Meta's; --inverse goes the other way.
formerly: xf046c7200e0d8940
convention: keep
params:
  heads: {config: [n_heads, num_attention_heads], type: int, must_agree: true, help: the number of query heads}
  # Where no config has it, the shapes tell. Taking `heads` instead would scramble the keys, with every shape right.
  kv_heads: {config: [n_kv_heads, num_key_value_heads], type: int, must_agree: true, formula: heads * k_rows // q_rows}
  head_dim: {config: head_dim, type: int, default: null, help: the size of a head}
  pairs: {formula: (head_dim or q_rows // heads) // 2}
  q_rows:
    formula: >-
      shape_of('layers.0.attention.wq.weight' if has('norm.weight') else 'model.layers.0.self_attn.q_proj.weight')[0]
  k_rows:
    formula: >-
      shape_of('layers.0.attention.wk.weight' if has('norm.weight') else 'model.layers.0.self_attn.k_proj.weight')[0]
  model_type: {config: model_type, default: llama}
  tied: {config: tie_word_embeddings, default: true}
uniform: i
rules:
  - {from: model.embed_tokens.weight, to: tok_embeddings.weight}
  # transformers rotates channel j with j + d/2, and Meta rotates neighbours.
  - from: model.layers.{i}.self_attn.{q,k,v}_proj.{kind}
    to: layers.{i}.attention.w{q,k,v}.{kind}
    expect: {model_type: [llama, mistral, qwen2]}
    comment: Gemma and others have these names, but compute otherwise.
    ops:
      - rearrange: {pattern: (heads 2 d) ... -> (heads d 2) ..., sizes: {d: pairs}, only: 0}
      - rearrange: {pattern: (kv_heads 2 d) ... -> (kv_heads d 2) ..., sizes: {d: pairs}, only: 1}
  - from: model.layers.{i}.self_attn.o_proj.{kind}
    to: layers.{i}.attention.wo.{kind}
    expect: head_dim or 2 * shape[-1] > shape[0]
    comment: >-
      It seems to be one of several model-parallel parts. To join them, name their folder and add
      `--recipe llama-parts` after this recipe. If the model is whole, set head_dim.
  - {from: "model.layers.{i}.mlp.{gate,down,up}_proj.{kind}", to: "layers.{i}.feed_forward.w{1,2,3}.{kind}"}
  - {from: "model.layers.{i}.{input,post_attention}_layernorm.weight", to: "layers.{i}.{attention,ffn}_norm.weight"}
  - {from: model.norm.weight, to: norm.weight}
  - {from: lm_head.weight, to: output.weight, optional: true}
  - {read: model.embed_tokens.weight, to: output.weight, when: not has('lm_head.weight'), expect: tied}
  - {drop: "model.layers.{i}.self_attn.rotary_emb.inv_freq", optional: true}
  - leave: rope.freqs
