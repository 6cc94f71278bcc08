"""Decides what happens to a run between its jobs, and how it ends."""
