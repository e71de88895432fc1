"""Runs lazy tensors into files and arrays, a block at a time."""
