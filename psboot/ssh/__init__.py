"""`--ssh`: carries a command from a laptop to the psboot on a login node, and its output back."""
