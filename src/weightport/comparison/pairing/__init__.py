"""Which weights, calls and activations of the reference stand for those of the port."""
