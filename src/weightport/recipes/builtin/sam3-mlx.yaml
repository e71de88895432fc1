version: 1
description: SAM3, in Meta's tree or in transformers', to MLX's kernel layouts.
convention: mlx
params:
  drop_freqs: {default: false, help: leave out the complex rotary tables}
strip: [model.]
replace:
  image_encoder: vision_encoder
  trunk: ""
rules:
  # Transposed convolutions.
  - from:
      # Meta
      - "{path...}.dconv_2x2{|_0|_1}.weight"
      - "{path...}.output_upscaling.{i}.weight"
      # transformers
      - "{path...}.scale_layers.{i}.weight"
      - "{path...}.upscale_conv{i}.weight"
    when: {ndim: 4}
    ops: [rearrange: in out h w -> out h w in]
    optional: true

  # Convolutions.
  - from:
      # Both
      - "{path...}.{boxes_pool_project,conv_s0,conv_s1,mask_downsample}.weight"
      - "{path...}.conv_layers.{i}.weight"
      # Meta
      - "{path...}.patch_embed.proj.weight | patch_embed.proj.weight"
      - "{path...}.conv_{1x1,3x3}.weight"
      - "{path...}.{semantic,instance}_seg_head.weight"
      - "{path...}.{mask_downscaling,mask_downsampler.encoder}.{i}.weight"
      - "{path...}.maskmem_backbone.{pix_feat_proj,out_proj}.weight"
      - "{path...}.dwconv.weight"
      # transformers
      - "{path...}.{patch_embeddings,memory_encoder}.projection.weight"
      - "{path...}.fpn_layers.{i}.proj{1,2}.weight"
      - "{path...}.{semantic,instance,feature}_projection.weight"
      - "{path...}.mask_embed.conv{i}.weight"
      - "{path...}.mask_downsampler.layers.{i}.conv.weight"
      - "{path...}.{final,depthwise}_conv.weight"
    when: {ndim: 4}
    ops: [rearrange: out in h w -> out h w in]
    optional: true

  # Four axes, but no kernel.
  - from: "{path...}.{maskmem_tpos_enc,memory_temporal_positional_encoding}"
    optional: true
  - {drop: "{path...}.freqs_cis", when: drop_freqs, optional: true}
  # Any other tensor with four axes is an error: it may be a kernel that the lists above lack.
  - {from: "{name...}", when: ndim < 4, optional: true}
