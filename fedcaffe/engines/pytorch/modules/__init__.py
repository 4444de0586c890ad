"""A user's `nn.Module` in place of a net's layers."""
