"""Reads and reserves a node's GPUs, CPUs, memory and ports."""
