"""PyTorch's formats, read and written without torch."""
