"""`--snapshot`: the frozen copy of the code that a run works in."""
