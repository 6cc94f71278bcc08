"""Running a sweep's trials on free slots, and avoiding bad GPUs."""
