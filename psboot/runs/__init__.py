"""The run folder, its event log and what can be read from them."""
