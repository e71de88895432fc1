platform: auto

model:
  latent_size: 32

sampler:
  max_noise_level: 80
  min_noise_level: 0.03
  num_noise_levels: 20
  rho: 7
  churn_max_noise_level: .inf

# Relative to the project's root.
data:
  stats_dir: stats
  static_dir: static
  data_dir: era5
  precipitation_interval_hours: 12
  train_years: [1979, 2018]
  train_stride: 1

training:
  learning_rate: 1e-2
  betas: [0.9, 0.95]
  epsilon: 1e-8
  seed: 0
  steps: 60
  save_every: 10
