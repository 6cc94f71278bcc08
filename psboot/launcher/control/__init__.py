"""Looking up a submitted run, and cancelling, restarting or entering it."""
