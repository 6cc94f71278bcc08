"""Unit tests of `psboot.display`."""
