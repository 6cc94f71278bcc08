"""Telling tasks that compute from tasks that only wait."""

import asyncio
import time
from collections.abc import Callable, Collection

from psboot.agent.tasks.task_run import TaskRun
from psboot.base.threads import in_thread

_WINDOW_SECONDS = 5
# A task that polls for its chief stays far below both.
_BUSY_CPU_SHARE = 0.03
_BUSY_BYTES_PER_SECOND = 100_000


async def report_busy(runs: Collection[TaskRun], is_busy: Callable[[str], object]) -> None:
    """Call back for each task that worked in the last window, until none is left."""
    before: dict[str, tuple[float, float, int]] = {}
    while runs:
        for run in list(runs):
            if run.processes:
                name, now = run.task.name, time.monotonic()
                seconds, count = await in_thread(run.processes.work_done)
                then, earlier_seconds, earlier_count = before.get(name, (now, seconds, count))
                before[name] = now, seconds, count
                # A total that fell lost a process, which is activity too.
                computes = abs(seconds - earlier_seconds) > _BUSY_CPU_SHARE * (now - then)
                if computes or abs(count - earlier_count) > _BUSY_BYTES_PER_SECOND * (now - then):
                    is_busy(name)
        await asyncio.sleep(_WINDOW_SECONDS)
