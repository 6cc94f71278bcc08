"""Pure planning: settings and node reports in, tasks and commands out."""
