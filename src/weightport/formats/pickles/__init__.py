"""Pickles, read as data.

`machine` turns one into a graph in which every object is an inert description; it imports and calls nothing that the
file names. `trees` then reads the few kinds of object that are listed in its table, and takes the rest as containers.
"""
