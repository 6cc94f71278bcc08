"""Reads and checks a trainer's absl flags, which live in absl's global FLAGS."""
