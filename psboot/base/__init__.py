"""Helpers that every layer uses: errors, text, /proc, locks and threads."""
