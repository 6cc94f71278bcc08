"""The backends, which start a run's agents and later find or stop the run."""
