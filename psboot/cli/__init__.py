"""The command line: flags, checks, the launcher and the verbs."""
