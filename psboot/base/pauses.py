"""Noticing that this process stood still, as in a job that Slurm suspends."""

# Lateness up to this is only a busy machine.
_SLACK_SECONDS = 0.5
# The nodes of a suspended job do not all wake at once.
_MOST_WAKING_SECONDS = 30


class PauseDetector:
    """Finds gaps between calls that should come at least every `interval`."""

    def __init__(self, now: float, interval: float) -> None:
        self._last = now
        self._interval = interval

    def extension(self, now: float) -> float:
        """Return how far to move deadlines: by the pause, and as long again for others to wake."""
        pause, self._last = now - self._last - self._interval, max(now, self._last)
        return pause + min(pause, _MOST_WAKING_SECONDS) if pause > _SLACK_SECONDS else 0
