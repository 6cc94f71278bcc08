"""Measurements on the Slurm lab. docs/performance.md has the method and the figures."""
