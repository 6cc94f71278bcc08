"""The agent that runs on each node."""
