"""Measuring one task: its step rate, its peak memory and its CPU time."""

import math
import resource
import time
from collections import deque
from collections.abc import Sequence

from psboot.agent.processes.task_processes import TaskProcesses
from psboot.protocol.events import TaskVitals

_WINDOW_SECONDS = 10


class StepRate:
    """Counts the steps of one task.

    Asynchronous workers report a global step, which rises as fast for a slow worker as for the
    others. So with `may_share_steps`, each report counts as the greatest common divisor of all the
    increases that the task has reported.
    """

    def __init__(self, *, may_share_steps: bool) -> None:
        self.step: int | None = None
        self._may_share_steps = may_share_steps
        self._stride = self._reports = self._risen = 0
        self._first = (0.0, 0, 0)
        # Recent times, each with the values of `_reports` and `_risen` at that time.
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


class Meter:
    """The running figures of one start of one task."""

    def __init__(self, task: str, attempt: int, step_rate: StepRate) -> None:
        self.step_rate = step_rate
        self.started_at: float | None = None
        self.is_sampled = False
        self._task, self._attempt = task, attempt
        self._peak_memory: int | None = None
        self._cpu_seconds: float | None = None
        self._quiet_seconds: float | None = None

    def showed_life(self, _output: object = None) -> None:
        if self._quiet_seconds is None and self.started_at is not None:
            self._quiet_seconds = round(time.monotonic() - self.started_at, 3)

    def sample(self, processes: TaskProcesses) -> tuple[int, float]:
        """Return the bytes in use and the CPU seconds so far, children included. Blocks."""
        memory, peak, seconds = processes.usage()
        self.is_sampled = True
        self._raise_to(max(memory, peak), seconds)
        return memory, self._cpu_seconds or 0

    def close(self, usage: resource.struct_rusage) -> None:
        """Take the kernel's final figures, which also cover a task that ended between samples."""
        # ru_maxrss is inherited across exec, so ignore it unless it exceeds the agent's.
        is_task_peak = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._raise_to(usage.ru_maxrss * 1024 * is_task_peak, usage.ru_utime + usage.ru_stime)

    def vitals(self, *, is_over: bool = False) -> TaskVitals:
        step_rate = self.step_rate
        rate = step_rate.mean_rate() if is_over else step_rate.rate(time.monotonic())
        return TaskVitals(
            self._task,
            self._attempt,
            step_rate.step,
            None if rate is None else float(f"{rate:.4g}"),
            step_rate.taken,
            self._peak_memory,
            self._cpu_seconds,
            self._quiet_seconds,
        )

    def _raise_to(self, memory: int, seconds: float) -> None:
        self._peak_memory = max(self._peak_memory or 0, memory) or None
        self._cpu_seconds = round(max(self._cpu_seconds or 0, seconds), 2)
