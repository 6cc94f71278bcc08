"""What all parts of the coordinator use: its state, the list of nodes, and root causes."""
