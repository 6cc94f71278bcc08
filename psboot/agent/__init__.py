"""The agent: psboot's process on each node, which starts and watches the node's tasks."""
