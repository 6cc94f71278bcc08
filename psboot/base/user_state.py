"""Where psboot keeps what it remembers for a user between runs."""

import os


def state_path(*names: str) -> str:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "psboot", *names)
