"""Checking, submitting and supervising a run, for the command line and the API alike."""
