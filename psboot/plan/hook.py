"""Locates the files that run inside the tasks. A container has this folder mounted in place."""

import os

HOOK = os.path.join(
    os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "agent", "python_hook"
)
