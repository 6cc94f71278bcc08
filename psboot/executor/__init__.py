"""`psboot.Executor`: the caller's side, and the worker."""
