"""The device, and how weights, data and updates lie on it."""
