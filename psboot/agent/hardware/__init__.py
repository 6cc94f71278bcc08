"""A node's GPUs, CPUs and ports."""
