"""The launcher: checks, submits and supervises a run, for the command line and the API."""
