"""A checked experiment, and its rounds."""
