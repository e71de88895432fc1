"""The encodings that several formats are built from."""
