"""What one task has done and used: its pace, its peak memory and its CPU time."""

import resource
import time

from psboot.agent.processes.task_processes import TaskProcesses
from psboot.agent.tasks.pace import Pace
from psboot.protocol.events import TaskVitals


class Meter:
    """The running figures of one start of one task."""

    def __init__(self, task: str, attempt: int, pace: Pace) -> None:
        self.pace = pace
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
        """Take the kernel's last word, which also covers a task that ended between two samples."""
        # A process that we spawned starts with our own peak as its.
        is_its_own = usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self._raise_to(usage.ru_maxrss * 1024 * is_its_own, usage.ru_utime + usage.ru_stime)

    def vitals(self, *, is_over: bool = False) -> TaskVitals:
        pace = self.pace
        rate = pace.mean_rate() if is_over else pace.rate(time.monotonic())
        return TaskVitals(
            self._task,
            self._attempt,
            pace.step,
            None if rate is None else float(f"{rate:.4g}"),
            pace.taken,
            self._peak_memory,
            self._cpu_seconds,
            self._quiet_seconds,
        )

    def _raise_to(self, memory: int, seconds: float) -> None:
        self._peak_memory = max(self._peak_memory or 0, memory) or None
        self._cpu_seconds = round(max(self._cpu_seconds or 0, seconds), 2)
