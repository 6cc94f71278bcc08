"""Splits a submission's time into queued, starting, running and recovering."""

from psboot.protocol import events

PERIODS = ("queued", "starting", "running", "recovering")


class TimeAccount:
    """Sums the seconds in each period. `RunView` passes it each event after applying it."""

    def __init__(self, submitted_at: float) -> None:
        self._seconds = dict.fromkeys(PERIODS, 0.0)
        self._period: str | None = "queued"
        self._since = submitted_at
        self._has_run = False
        # The time of the last failure. The time since counts as recovering if a restart follows.
        self._failed_at: float | None = None

    def seconds(self, now: float) -> dict[str, float]:
        totals = dict(self._seconds)
        if self._period:
            totals[self._period] += max(0, now - self._since)
        return totals

    def take(self, event: events.Event, time: float, state: str, *, is_between: bool) -> None:
        """Account for an event that led to `state`. `is_between` means between two attempts."""
        if isinstance(event, events.TaskEnded) and event.state == "failed" and not event.failure:
            self._failed_at = self._failed_at or time
        elif isinstance(event, events.NodeLeft):
            self._failed_at = self._failed_at or (time if event.spare else None)
        elif isinstance(event, events.RestartingAlone | events.AttemptStarted):
            self._failed_at = None
        self._has_run |= is_between or state == "running"
        starting = "recovering" if self._has_run else "starting"
        period = {"pending": "queued", "starting": starting, "running": "running"}.get(state)
        period = "recovering" if is_between and period else period
        if period != self._period:
            time = max(self._since, (self._failed_at or time) if is_between else time)
            self._seconds, self._period, self._since = self.seconds(time), period, time
