# A trainer of GenCast, DeepMind's diffusion model for ensemble weather forecasts.

scopes:
  inference:
    - model
    - sampler
    - data.stats_dir
    - data.static_dir
    - data.precipitation_interval_hours
    - data.stats_digest
  resume:
    - model
    - sampler
    - data.stats_dir
    - data.static_dir
    - data.precipitation_interval_hours
    - data.stats_digest
    - data.data_dir
    - data.train_years
    - data.train_stride
    - training.learning_rate
    - training.betas
    - training.epsilon
    - training.seed
    - parallel.mode
    - parallel.num_devices
    - parallel.global_batch_size
    - parallel.axis_name

defaults:
  parallel: {mode: single, num_devices: 1, global_batch_size: 1, axis_name: devices}
  # Set it to stats_digest(stats), and the statistics are compared by content as well as by folder name.
  data: {stats_digest: null}

statistics:
  coordinates:
    level: [50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000]
  files:
    mean_by_level.nc:
      variables: &inputs
        <<: &predicted
          2m_temperature: []
          mean_sea_level_pressure: []
          10m_v_component_of_wind: []
          10m_u_component_of_wind: []
          sea_surface_temperature: []
          temperature: [level]
          geopotential: [level]
          u_component_of_wind: [level]
          v_component_of_wind: [level]
          vertical_velocity: [level]
          specific_humidity: [level]
        geopotential_at_surface: []
        land_sea_mask: []
        total_precipitation_12hr: []
    stddev_by_level.nc:
      variables: *inputs
      positive: true
    diffs_stddev_by_level.nc:
      variables: *predicted
      positive: true
    min_by_level.nc:
      variables:
        sea_surface_temperature: []
