"""psboot's tests, and the lab that they and the benchmarks run in."""
