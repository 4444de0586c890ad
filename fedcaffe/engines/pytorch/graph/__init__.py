"""A net's layers as PyTorch operations, and their rewrites for speed."""
