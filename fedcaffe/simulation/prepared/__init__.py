"""What is checked and worked out once, before the first round."""
