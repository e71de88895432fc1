version: 1
description: Prepare a FlaxBERT tree, or one of its training checkpoints, for fine-tuning.
convention: keep
params:
  num_classes: {type: int, default: null, help: the size of the classifier; without it the present one stays}
  keep_masked_lm_head: false
  seed: 0
  # A trained classifier of the right size stays. Beside a masked-LM head it is only the next-sentence head.
  new_head:
    type: bool
    formula: >-
      num_classes != null and (has('predictions_output.bias') or not has('classification.kernel')
      or shape_of('classification.kernel')[0] != num_classes)
strip: [target., params.]
rules:
  - from: bert.{rest...}
  - {from: GatherIndexes_0, optional: true}
  - {drop: "state.{optimizer...}", optional: true}

  - {from: "predictions_{rest...}", when: keep_masked_lm_head}
  - {drop: "predictions_{rest...}", optional: true}

  - {drop: "classification.{kernel,bias}", when: new_head, optional: true}
  - {from: "classification.{rest}", optional: true}
  - read: bert.embeddings_layer_norm.scale  # For the width and the dtype.
    when: new_head
    expect: num_classes != null and num_classes > 0
    to: classification.kernel
    ops: [init: {kind: normal, std: 0.02, seed: seed, shape: [num_classes, "shape[0]"]}]
  - read: bert.embeddings_layer_norm.scale
    when: new_head
    to: classification.bias
    ops: [init: {kind: zeros, shape: [num_classes]}]
