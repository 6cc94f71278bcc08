"""Reading and checking a trainer's absl flags, which live in absl's global FLAGS."""
