"""Lazy tensors, their views and kernels, and the checkpoints that name them."""
