"""Trains and scores modules that read tokens: the built-in ones, and users' own."""
