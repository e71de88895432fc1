"""Coverage-guided fuzzing of every parser that weightport has of its own. Run `python -m fuzz --help`."""
