"""Unit tests of `psboot.spec`."""
