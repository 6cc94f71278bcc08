"""Unit tests of `psboot.runs`."""
