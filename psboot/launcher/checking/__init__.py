"""Reading what the user typed, and checking it without asking Slurm."""
