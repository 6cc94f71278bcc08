"""Unit tests of `psboot.plan`."""
