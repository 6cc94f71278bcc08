"""Writes its interpreter, folder and variables to a file. `uv run` or the like runs it as a script."""

import json
import os
import sys

if __name__ == "__main__":
    # Python may have changed os.environ by now.
    with (
        open("/proc/self/environ", "rb") as variables,
        open(sys.argv[1], "w", encoding="ascii") as file,
    ):
        entries = os.fsdecode(variables.read()).split("\0")
        env = dict(entry.split("=", 1) for entry in entries if "=" in entry)
        json.dump([sys.executable, os.getcwd(), env], file)
