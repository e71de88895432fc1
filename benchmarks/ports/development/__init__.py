"""The ports that comparison and inference were developed against."""
