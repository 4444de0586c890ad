"""Triggers, and how they are drawn on a batch."""
