"""Watching the training of a gang: its progress, its rhythm and the alerts. It does no I/O."""
