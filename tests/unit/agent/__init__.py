"""Unit tests of `psboot.agent`."""
