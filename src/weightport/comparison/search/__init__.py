"""Finds the first activation of the port that is wrong, and the module that made it so."""
