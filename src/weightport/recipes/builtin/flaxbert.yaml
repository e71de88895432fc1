version: 1
description: BERT from transformers to FlaxBERT, with a kernel for each attention head.
convention: linen
params:
  heads: {config: num_attention_heads, type: int, must_agree: true, help: the number of attention heads}
  model_type: {config: model_type, default: bert}
uniform: i
rules:
  # BertModel's names lack the prefix `bert.`, hence {bert.|}.
  - from: "{bert.|}embeddings.{word,token_type}_embeddings.weight"
    to: bert.{word,type}_embeddings.embedding
  - from: "{bert.|}embeddings.position_embeddings.weight"
    to: bert.position_embeddings.embedding
    ops: [rearrange: position hidden -> 1 position hidden]
    expect: {model_type: bert}
    comment: RoBERTa has the same names, but counts positions from 2.
  - from: "{bert.|}embeddings.LayerNorm.{weight|gamma,bias|beta}"
    to: bert.embeddings_layer_norm.{scale,bias}

  - from: "{bert.|}encoder.layer.{i}.attention.self.{query,key,value}.weight"
    to: bert.encoder_layer_{i}.self_attention.attn.{query,key,value}.kernel
    ops: [rearrange: (heads d) hidden -> heads hidden d]
  - from: "{bert.|}encoder.layer.{i}.attention.self.{query,key,value}.bias"
    to: bert.encoder_layer_{i}.self_attention.attn.{query,key,value}.bias
    ops: [rearrange: (heads d) -> heads d]
  - from: "{bert.|}encoder.layer.{i}.attention.output.dense.weight"
    to: bert.encoder_layer_{i}.self_attention.attn.output.kernel
    ops: [rearrange: hidden (heads d) -> heads d hidden]
  # Every head adds a bias. The first gets all of it; after training, each holds a part.
  - from: "{bert.|}encoder.layer.{i}.attention.output.dense.bias"
    to: bert.encoder_layer_{i}.self_attention.attn.output.bias
    ops: [rearrange: hidden -> 1 hidden, pad: {size: heads}]
    inverse: [sum: 0]
  - from: "{bert.|}encoder.layer.{i}.{attention.output,output}.LayerNorm.{weight|gamma,bias|beta}"
    to: bert.encoder_layer_{i}.{self_attention,output}_layer_norm.{scale,bias}
  - from: "{bert.|}encoder.layer.{i}.{intermediate,output}.dense.weight"
    to: bert.encoder_layer_{i}.feed_forward.{intermediate,output}.kernel
    ops: [transpose]
  - from: "{bert.|}encoder.layer.{i}.{intermediate,output}.dense.bias"
    to: bert.encoder_layer_{i}.feed_forward.{intermediate,output}.bias

  - {from: "{bert.|}pooler.dense.weight", to: bert.pooler.kernel, ops: [transpose], optional: true}
  - {from: "{bert.|}pooler.dense.bias", to: bert.pooler.bias, optional: true}
  - from: "{cls.seq_relationship|classifier}.{weight,bias}"
    to: classification.{kernel,bias}  # FlaxBERT keeps this kernel as [classes, hidden].
    optional: true
  - from: cls.predictions.transform.dense.weight
    to: predictions_transform_dense.kernel
    ops: [transpose]
    optional: true
  - from: ["cls.predictions.{transform.dense.,}bias", "cls.predictions.transform.LayerNorm.{weight|gamma,bias|beta}"]
    to: ["predictions_{transform_dense,output}.bias", "predictions_transform_layernorm.{scale,bias}"]
    optional: true
  - {drop: cls.predictions.decoder.weight, same_as: "{bert.|}embeddings.word_embeddings.weight", optional: true}
  - {drop: cls.predictions.decoder.bias, same_as: cls.predictions.bias, optional: true}
  - {drop: ["{bert.|}embeddings.{position,token_type}_ids", global_step], optional: true}
  - {to: GatherIndexes_0, ops: [init: empty]}
