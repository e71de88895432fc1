# Inferred by running both models.
version: 1
rules:
  # Verified against the reference's activations.
  - from: '{i}.{weight,bias}'
    to: layers.{i}.{weight,bias}
