"""Inference from names and shapes alone: pair the layers, then say what is in doubt."""
