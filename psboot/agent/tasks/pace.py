"""A task's step rate, from what it reports through `psboot.client.progress`."""

import math
from collections import deque
from collections.abc import Sequence

_WINDOW_SECONDS = 10


class Pace:
    """Counts the steps of one task.

    Asynchronous workers report a global step, which a slow one sees rise as fast as the others do.
    So where `may_share_steps`, each report counts as the stride that all its reports have in common.
    """

    def __init__(self, *, may_share_steps: bool) -> None:
        self.step: int | None = None
        self._may_share_steps = may_share_steps
        self._stride = self._reports = self._risen = 0
        self._first = (0.0, 0, 0)
        # The time, and the two counts then.
        self._marks: deque[tuple[float, int, int]] = deque()

    @property
    def taken(self) -> int:
        return self._steps(self._reports, self._risen)

    def report(self, now: float, steps: Sequence[int]) -> None:
        for step in steps:
            # A step that falls begins another epoch.
            if self.step is not None and step > self.step:
                self._stride = math.gcd(self._stride, step - self.step)
                self._reports, self._risen = self._reports + 1, self._risen + step - self.step
            self.step = step
        if not self._marks:
            self._first = (now, self._reports, self._risen)
        self._marks.append((now, self._reports, self._risen))
        while len(self._marks) > 3 and self._marks[1][0] < now - _WINDOW_SECONDS:
            self._marks.popleft()

    def rate(self, now: float) -> float | None:
        """Return the recent steps per second. It falls once the next report is overdue."""
        if len(self._marks) < 2:
            return None
        last = self._marks[-1][0]
        gap = (last - self._marks[0][0]) / (len(self._marks) - 1)
        end = max(last, now - 2 * gap)
        older = [mark for mark in self._marks if mark[0] <= end - max(_WINDOW_SECONDS, 2 * gap)]
        then, reports, risen = older[-1] if older else self._marks[0]
        steps = self._steps(self._reports - reports, self._risen - risen)
        return steps / (end - then) if end > then else None

    def mean_rate(self) -> float | None:
        then, reports, risen = self._first
        seconds = self._marks[-1][0] - then if self._marks else 0
        return (self.taken - self._steps(reports, risen)) / seconds if seconds else None

    def _steps(self, reports: int, risen: int) -> int:
        return reports * self._stride if self._may_share_steps else risen
