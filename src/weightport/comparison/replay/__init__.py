"""Common steps of a network in NumPy, each with a search for the settings that reproduce a recorded output."""
