"""The state machine that decides what runs where, with a file for each policy."""
