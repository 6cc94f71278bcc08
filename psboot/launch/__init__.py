"""Starting the agents and watching them from outside."""
