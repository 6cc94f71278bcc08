"""A real Slurm cluster and a stand-in GPU driver, for tests and benchmarks."""
