"""Reads data sets, deals them out to participants, and serves their batches."""
