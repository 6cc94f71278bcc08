"""Turning a run into text, a live view or a page."""
