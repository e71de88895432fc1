"""One side's tensors, grouped into the layers that inference pairs."""
