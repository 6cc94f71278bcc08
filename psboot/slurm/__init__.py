"""Runs Slurm's commands, parses their output, and builds job requests."""
