"""The `psboot` command: help, launching a run, and the verbs."""
