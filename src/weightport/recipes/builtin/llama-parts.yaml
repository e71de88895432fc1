version: 1
description: Meta's Llama to its model-parallel parts; --inverse joins a folder of consolidated.NN.pth.
convention: keep
params:
  parts: {type: int, help: the number of parts}
  split_vocabulary:
    type: bool
    help: true if the parts divide the rows of the embedding, as in Llama 3; false if its columns, as in Llama 2
    formula: not has('00.norm.weight') or shape_of('00.tok_embeddings.weight')[1] == shape_of('00.norm.weight')[0]
uniform: [part, i]
rules:
  - from: layers.{i}.{attention.wq,attention.wk,attention.wv,feed_forward.w1,feed_forward.w3}.weight
    to: "{part:02}.layers.{i}.{attention.wq,attention.wk,attention.wv,feed_forward.w1,feed_forward.w3}.weight"
    ops: &by_rows [rearrange: (parts out) in -> parts out in, unstack: part]
    expect: shape[0] == shape[1]
    comment: The queries are as wide as the model, so a part seems to be missing.
  - from: layers.{i}.{attention.wo,feed_forward.w2}.weight
    to: "{part:02}.layers.{i}.{attention.wo,feed_forward.w2}.weight"
    ops: &by_columns [rearrange: out (parts in) -> parts out in, unstack: part]
  - {from: tok_embeddings.weight, to: "{part:02}.tok_embeddings.weight", ops: *by_rows, when: split_vocabulary}
  - {from: tok_embeddings.weight, to: "{part:02}.tok_embeddings.weight", ops: *by_columns, when: not split_vocabulary}
  - {from: output.weight, to: "{part:02}.output.weight", ops: *by_rows}

  # Every part has a copy of these.
  - from: layers.{i}.{attention,ffn}_norm.weight
    to: "{part:02}.layers.{i}.{attention,ffn}_norm.weight"
    ops: &copied [repeat: width -> parts width, unstack: part]
  - {from: norm.weight, to: "{part:02}.norm.weight", ops: *copied}
  - {from: rope.freqs, to: "{part:02}.rope.freqs", ops: *copied, optional: true}
