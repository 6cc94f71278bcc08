"""The checks that `psboot doctor` makes of a machine, a Slurm site and its nodes."""
