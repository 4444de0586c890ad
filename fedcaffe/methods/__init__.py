"""Attacks, defences and the arithmetic on updates that they share."""
