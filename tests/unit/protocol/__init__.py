"""Unit tests of `psboot.protocol`."""
