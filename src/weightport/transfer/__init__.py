"""The verbs: open, save, convert, load, diff and verify."""
