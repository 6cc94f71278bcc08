"""The messages between psboot's processes, and the events that the event log stores."""
