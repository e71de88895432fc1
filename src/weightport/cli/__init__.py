"""The command: argument parsing and rendering only."""
