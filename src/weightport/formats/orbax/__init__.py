"""Orbax checkpoints: folders of zarr arrays, most often inside an OCDBT store."""
