"""Moving tensors to and from GPUs."""
