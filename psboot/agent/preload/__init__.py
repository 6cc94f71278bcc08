"""`--preload`: importing once, and forking tasks from there."""
