"""Supervising a gang: a group of tasks that start, fail and stop together."""
