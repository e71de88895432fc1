"""PyTorch's formats, read and written without torch."""

from weightport.tensors.checkpoint import CONVENTION_KEY

SAVED_BY_TORCH = {CONVENTION_KEY: "torch"}
