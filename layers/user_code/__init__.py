"""A study's own Python: which files it is, what they read, and whether they may run."""
