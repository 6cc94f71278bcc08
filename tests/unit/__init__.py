"""Tests that need no Slurm, in folders named after psboot's packages."""
