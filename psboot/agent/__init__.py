"""What runs on each node."""
