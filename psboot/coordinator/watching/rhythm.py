"""Learns how long a training's steps and pauses usually take."""

from collections import deque
from collections.abc import Iterable

from psboot.protocol.events import Baseline

# A pause is a stall at this many times the longest one so far.
_TIMES_THE_LONGEST = 5
# Until the rhythm is known, and after the last step, the floor counts this many times.
_TIMES_THE_FLOOR = 6
_GAPS_TO_LEARN = 3
# Each hang at the same step multiplies the limit there by this.
_RAISE = 4

_WINDOW_SECONDS, _WINDOW_SAMPLES, _WINDOWS_KEPT = 10, 3, 360
_TIMES_SLOWER, _SLOW_WINDOWS = 2, 3
# A slowdown must last a twentieth of the attempt's age, within these bounds.
_SLOW_SECONDS = (60, 900)


def _median(values: Iterable[float]) -> float:
    """Return the high median. Importing `statistics` would cost every agent memory."""
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


class Pauses:
    """The time since the last step or other sign of work, and how long that may get."""

    def __init__(self, baseline: Baseline, floor: float, now: float) -> None:
        self.last_work, self.steps_seen = now, 0
        self._baseline, self._floor, self._startup = baseline, floor, 0.001

    def take_work(self, now: float, *, is_step: bool) -> None:
        baseline, gap = self._baseline, round(now - self.last_work, 3)
        if not self.steps_seen:
            self._startup = max(self._startup, gap)
        else:
            baseline.longest_gap = max(baseline.longest_gap, gap)
        # One line that looks like a step does not show that more will come.
        if is_step and self.steps_seen:
            baseline.startup = max(baseline.startup, self._startup)
        self.last_work, self.steps_seen = now, self.steps_seen + is_step

    def limit(self, step: int | None, *, is_finished: bool) -> float:
        baseline = self._baseline
        limit = max(self._floor, _TIMES_THE_LONGEST * baseline.longest_gap)
        if is_finished or self.steps_seen <= _GAPS_TO_LEARN:
            limit = max(
                limit, _TIMES_THE_FLOOR * self._floor, _TIMES_THE_LONGEST * baseline.startup
            )
        return limit * float(_RAISE ** min(baseline.hangs, 16) if step == baseline.hung_at else 1)

    def take_hang(self, step: int | None) -> None:
        baseline = self._baseline
        baseline.hangs = 1 + (baseline.hangs if step == baseline.hung_at else 0)
        baseline.hung_at = step


class Pace:
    """The seconds for a step. Medians over short windows leave out saves and validations."""

    def __init__(self, baseline: Baseline, tasks: int, now: float) -> None:
        if baseline.tasks != tasks:
            baseline.pace, baseline.tasks = 0, tasks
        self.recent = 0.0
        self._baseline, self._began, self._window_began = baseline, now, now
        self._window: list[float] = []
        self._usual = deque([baseline.pace] * 30 * bool(baseline.pace), maxlen=_WINDOWS_KEPT)
        # When each window of the current slowdown ended.
        self._slow: list[float] = []

    def take(self, now: float, pace: float) -> bool | None:
        """Tell whether the training has stayed slow, or is at its usual pace. None is neither."""
        self._window_began = self._window_began if self._window else now
        self._window.append(pace)
        if len(self._window) < _WINDOW_SAMPLES or now < self._window_began + _WINDOW_SECONDS:
            return None
        self.recent, self._window = _median(self._window), []
        if self._baseline.pace and self.recent > _TIMES_SLOWER * self._baseline.pace:
            self._slow = [*self._slow[: _SLOW_WINDOWS - 1], now]
            needed = min(
                max((self._slow[0] - self._began) / 20, _SLOW_SECONDS[0]), _SLOW_SECONDS[1]
            )
            return (len(self._slow) == _SLOW_WINDOWS and now >= self._slow[0] + needed) or None
        self._slow = []
        self._usual.append(self.recent)
        if len(self._usual) >= _SLOW_WINDOWS:
            self._baseline.pace = _median(self._usual)
        # A pace that hovers at the threshold must not raise one alert after another.
        return False if self.recent < 1.5 * self._baseline.pace else None
