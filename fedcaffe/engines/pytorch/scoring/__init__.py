"""Logits, values and gradients of the TEST net."""
