"""Telling tasks that compute from tasks that only wait."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Collection

from psboot.agent.tasks.task_run import TaskRun
from psboot.base.threads import in_thread

_WINDOW_SECONDS, _WINDOWS_IN_A_MINUTE = 5, 12
# CPU seconds and bytes, for each second. A task that polls for its chief stays below both.
_BUSY_RATES = (0.03, 100_000)


class Workload:
    """One task's work over the last minute."""

    def __init__(self) -> None:
        self._totals: tuple[float, int] | None = None
        self._windows: deque[list[float]] = deque(maxlen=_WINDOWS_IN_A_MINUTE)

    def is_busy(self, totals: tuple[float, int]) -> bool:
        """Take the totals at the end of a window. A short burst, such as one poll, is not work."""
        before, self._totals = self._totals or totals, totals
        # A total falls when a process exits, which counts as activity too.
        self._windows.append([abs(now - then) for now, then in zip(totals, before, strict=True)])
        return any(
            amounts[-1] > rate * _WINDOW_SECONDS
            and sum(amounts) > rate * _WINDOW_SECONDS * _WINDOWS_IN_A_MINUTE
            for rate, amounts in zip(_BUSY_RATES, zip(*self._windows, strict=True), strict=True)
        )


async def report_busy(runs: Collection[TaskRun], is_busy: Callable[[str], object]) -> None:
    """Call back for each task that worked in the last window, until none is left."""
    workloads: dict[str, Workload] = defaultdict(Workload)
    while runs:
        for run in list(runs):
            if run.processes:
                totals = await in_thread(run.processes.work_done)
                if workloads[run.task.name].is_busy(totals):
                    is_busy(run.task.name)
        await asyncio.sleep(_WINDOW_SECONDS)
