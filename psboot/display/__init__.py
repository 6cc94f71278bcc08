"""Shows a run as plain text, as a live terminal view or as an HTML page."""
