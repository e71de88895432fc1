version: 1
params:
  heads: {config: heads}
strip: [model.]
replace: {image_encoder: vision}
rules:
  # Fused, with unequal widths.
  - from: layers.{i}.{q,k}.weight
    to: block_{i}.qk.kernel
    ops:
      - concat: 0
      - rearrange: (heads d) in -> in heads d
  - from: experts.{e}.weight
    to: experts.kernel
    ops:
      - stack: e
  - from: norm.{weight|gamma}
    to: norm.scale
    ops:
      - cast: float16
  - from: vision.table
    to: table
    ops:
      - reshape: [-1]
      - pad: {axis: 0, after: 2}
  - drop: head.weight
    same_as: embedding
otherwise: keep
