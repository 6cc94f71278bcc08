"""What the parts say to each other, and what the event log stores."""
