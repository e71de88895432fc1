# Inferred by running both models.
version: 1
rules:
  # Verified: each layer's output equals its twin's.
  - from: '{i}.{weight,bias}'
    to: layers.{i}.{weight,bias}
