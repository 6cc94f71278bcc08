"""A clock that stops while the process is suspended, so that no timeout counts that time."""

# A reading that is late by less than this is put down to a busy machine.
_SLACK_SECONDS = 0.5
# The nodes of a suspended job do not all resume at once.
_MAX_RESUMING_SECONDS = 30


class Clock:
    """Monotonic time, less the gaps between calls of `advance`, which must come every `interval`.

    It is given the real time and reads no clock itself, so pure code can use it.
    """

    def __init__(self, real: float, interval: float) -> None:
        self.now = self.real = real
        self._interval = interval
        self._suspended_in_all = self._last_suspension = 0.0
        self._resumed_at = real

    def advance(self, real: float) -> float:
        """Take the real monotonic time, and return this clock's."""
        gap = real - self.real - self._interval
        if gap > _SLACK_SECONDS:
            self._suspended_in_all += gap
            self._last_suspension, self._resumed_at = gap, real
        self.real = max(real, self.real)
        self.now = self.real - self._suspended_in_all
        return self.now

    def from_real(self, real: float) -> float:
        """Return what this clock showed at a recent real time."""
        not_yet_suspended = min(max(0, self._resumed_at - real), self._last_suspension)
        return real - self._suspended_in_all + not_yet_suspended

    def has_passed(self, deadline: float) -> bool:
        """Tell whether another process has missed a deadline.

        After a suspension, the others get as long again to resume, up to half a minute.
        """
        resuming = min(self._last_suspension, _MAX_RESUMING_SECONDS)
        return self.now > deadline and self.real >= self._resumed_at + resuming
