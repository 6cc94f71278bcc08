"""Waits for a condition by polling."""

import time
from collections.abc import Callable


def wait_until(condition: Callable[[], object], seconds: float, every: float) -> bool:
    """Try a condition every so often, at least once. Returns False if `seconds` pass first."""
    deadline = time.monotonic() + seconds
    while not condition():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(every, left))
    return True
