"""Unit tests of `psboot.launcher`."""
