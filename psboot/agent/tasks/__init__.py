"""A node's tasks, from the coordinator's order to their exit."""
