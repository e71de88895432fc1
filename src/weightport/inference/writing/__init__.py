"""Turns matches into a short recipe of patterns."""
