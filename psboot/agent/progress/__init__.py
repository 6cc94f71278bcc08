"""Reading a task's progress from its output and from its calls of `psboot.client`."""
