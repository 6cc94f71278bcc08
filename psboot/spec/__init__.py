"""psboot's options, and the checked settings of a run."""
