"""TensorFlow's checkpoint bundles."""
