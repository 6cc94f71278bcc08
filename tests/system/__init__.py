"""Tests that run the real psboot command, locally or in the Slurm lab."""
