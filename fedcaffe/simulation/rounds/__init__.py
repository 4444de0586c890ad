"""What runs in each round."""
