version: 1
description: GenCast's Haiku tree to a PyTorch or MLX state dict. Chain it after gencast.
convention: torch
strip: [params.]
uniform: i
rules:
  - from: fourier_features_mlp/~/mlp/~/linear_{n}.{w,b}
    to: fourier_features_mlp.{n}.{weight,bias}
    ops: &linear [transpose: {only: 0}]

  - from: "{graph}_gnn/~_networks_builder/{name}_mlp/~/linear_{n}.{w,b}"
    to: "{graph}_gnn.{name}.mlp.{n}.{weight,bias}"
    ops: *linear
  - from: "{graph}_gnn/~_networks_builder/{name}_norm_conditioning/linear.{w,b}"
    to: "{graph}_gnn.{name}.norm_conditioning.{weight,bias}"
    ops: *linear

  - from: mesh_transformer/~/transformer/block_{i:02}/mha_proj_{q,k,v}.w
    to: mesh_transformer.blocks.{i}.mha_proj_{q,k,v}.weight
    ops: [transpose]
  - from: mesh_transformer/~/transformer/block_{i:02}/{mha_final,ffw_up,ffw_down}.{w,b}
    to: mesh_transformer.blocks.{i}.{mha_final,ffw_up,ffw_down}.{weight,bias}
    ops: [transpose: {only: [0, 2, 4]}]
  - from: mesh_transformer/~/transformer/block_{i:02}/block_{i:02}_norm_conditioning{,_1}/linear.{w,b}
    to: mesh_transformer.blocks.{i}.{mha,ffw}_norm_conditioning.{weight,bias}
    ops: [transpose: {only: [0, 2]}]
  - from: mesh_transformer/~/transformer/transformer_final_norm_conditioning/linear.{w,b}
    to: mesh_transformer.final_norm_conditioning.{weight,bias}
    ops: *linear

  - {drop: "{name}_config.{rest...}", optional: true}
