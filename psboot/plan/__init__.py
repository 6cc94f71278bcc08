"""Turns settings and node reports into tasks and commands, without any I/O."""
