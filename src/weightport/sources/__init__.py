"""Turning whatever a user points at into a Checkpoint."""
