"""Two arrays, with no model in view: how far apart they are, how they may be laid out, and what values they hold."""
