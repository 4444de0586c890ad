"""Local training, one participant at a time or in lanes."""
