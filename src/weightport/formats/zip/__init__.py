"""Zip archives, which hold npz, torch and Keras files.

The standard library's zipfile reads a member only as a stream, and writes only in order. We need members' offsets,
so that threads can read and write parts of them at once.
"""
