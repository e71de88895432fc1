"""HDF5, and the formats built on it: Keras and NetCDF-4."""
