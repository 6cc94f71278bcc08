"""Acting on a submitted run: reading its status, cancelling, restarting and running commands."""
