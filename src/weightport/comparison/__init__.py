"""Comparing two traces: pairing their modules, finding the first that diverges, and saying why."""
