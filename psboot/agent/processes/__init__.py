"""Starting, signalling, reading and killing processes."""
