version: 1
description: TRIBE v2 from PyTorch (the Lightning file or an export) to the fields of the burn port, as float32.
formerly: x9941411a40b5535c
convention: burn
params:
  modalities:
    config: [model_build_args.feature_dims, feature_dims]
    type: list
    must_agree: true
    help: the modalities in the model's own order, such as text,audio,video
  n_subjects: {type: int, default: -1, help: the row of the average subject; the last one unless set}
  time_pos_embedding: {default: true, help: false for a model that was built without one}
  # In an MLP, a Linear comes every 4 modules with norms, and every 3 without. Each formula serves both directions.
  projector_stride: {formula: "4 if has('projectors.*.1.weight') or has('projectors.*.ln_weight') else 3"}
  combiner_stride: {formula: "4 if has('combiner.1.weight') or has('combiner.*.ln_weight') else 3"}
  # On the way back, the first layer of a deeper MLP must keep its index.
  deep_projectors: {formula: "has('projectors.*.Mlp.layers.1.*')"}
  deep_combiner: {formula: "has('combiner.layers.1.*')"}
strip: [state_dict., model.]
uniform: i
rules:
  # A projector is a set of matrices by subject, one Linear, or an MLP.
  - from: projectors.{modalities[k]}.{weights,bias}
    when: ndim > 1
    to: projectors.{k}.SubjectLayers.{weights,bias}
    optional: true
  - read: projectors.{modalities[k]}.weights
    to: projectors.{k}.SubjectLayers.w_avg_t
    ops: &average [slice: {index: n_subjects}, rearrange: in out -> 1 out in]
    optional: true
  - from: projectors.{modalities[k]}.{weight,bias}
    when: not deep_projectors
    to: projectors.{k}.Mlp.layers.0.linear.{weight,bias}
    ops: &linear [transpose: {only: 0}]
    optional: true
  - from: projectors.{modalities[k]}.{projector_stride*l}.{weight,bias}
    to: projectors.{k}.Mlp.layers.{l}.linear.{weight,bias}
    ops: *linear
    optional: true
  - from: projectors.{modalities[k]}.{4*l+1}.{weight,bias}
    to: projectors.{k}.Mlp.layers.{l}.ln_{weight,bias}
    optional: true

  - from: combiner.{weight,bias}
    when: not deep_combiner
    to: combiner.layers.0.linear.{weight,bias}
    ops: *linear
    optional: true
  - from: combiner.{combiner_stride*l}.{weight,bias}
    to: combiner.layers.{l}.linear.{weight,bias}
    ops: *linear
    optional: true
  - {from: "combiner.{4*l+1}.{weight,bias}", to: "combiner.layers.{l}.ln_{weight,bias}", optional: true}
  - {from: time_pos_embed, when: time_pos_embedding, expect: {ndim: 3}}
  - {from: subject_embed.weight, to: subject_embed, expect: {ndim: 2}, optional: true}
  - {from: temporal_smoothing.weight, to: temporal_smoothing_kernel, expect: {ndim: 3}, optional: true}

  # x-transformers lists attention and feed-forward in turn. A gain of [H] would be an RMSNorm, which the port lacks.
  - from: ["encoder.layers.{2*i}.0.0.g", "encoder.layers.{2*i+1}.0.0.g"]
    to: encoder.{attn,ff}_norms.{i}.g
    expect: {shape: [1]}
  - from: ["encoder.layers.{2*i}.2.residual_scale", "encoder.layers.{2*i+1}.2.residual_scale"]
    to: encoder.{attn,ff}_residuals.{i}.residual_scale
    expect: {ndim: 1}
  - from: encoder.layers.{2*i}.1.to_{q,k,v}.weight
    to: encoder.attns.{i}.to_qkv.weight
    ops: [concat: 0, transpose]
  - from: encoder.layers.{2*i}.1.to_out.weight
    to: encoder.attns.{i}.to_out.weight
    ops: [transpose]
  - from: encoder.layers.{2*i+1}.1.ff.{0.0,2}.{weight,bias}
    to: encoder.ffs.{i}.{fc1,fc2}.{weight,bias}
    ops: [transpose: {only: [0, 2]}]
  - {from: encoder.final_norm.g, expect: {shape: [1]}}
  - {drop: encoder.rotary_pos_emb.inv_freq, optional: true}  # The port computes its rotary tables.

  - {from: low_rank_head.weight, ops: [transpose], optional: true}
  - from: predictor.{weights,bias}
    to: predictor.{weights,bias}
    expect:
      - ndim == 3
      - has('low_rank_head.weight') or shape[1] == shape_of('encoder.layers.0.2.residual_scale')[0]
  - {read: predictor.weights, to: predictor.w_avg_t, ops: *average}
  - {drop: "{optimizer_states,lr_schedulers,callbacks,loops}.{rest...}", optional: true}
---
convention: keep
rules:
  - from: "{name...}"
    expect: {dtype: [float32, float16, bfloat16]}
    ops: [cast: float32]
