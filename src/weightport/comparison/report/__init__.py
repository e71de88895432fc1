"""The outcome of a comparison: as data, as text and as a page."""
