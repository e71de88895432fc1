"""NumPy's formats: the npy record, files of one or many records, and npz."""
