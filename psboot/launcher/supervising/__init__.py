"""Watching a run's agents from outside, until the run ends or is requeued."""
