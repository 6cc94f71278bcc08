"""Unit tests of `psboot.transport`."""
