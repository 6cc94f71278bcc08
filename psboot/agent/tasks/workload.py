"""Telling tasks that compute from tasks that only wait."""

import asyncio
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable

from psboot.agent.tasks.task_run import TaskRun
from psboot.base.threads import in_thread
from psboot.hardware.gpus import Card
from psboot.protocol.events import IDLE_BELOW_PERCENT

_WINDOW_SECONDS, _WINDOWS_IN_A_MINUTE = 5, 12
# CPU seconds and bytes, for each second. A task that polls for its chief stays below both.
_BUSY_RATES = (0.03, 100_000)
# A time of day, with any date before it. It makes a repeated line look new.
_TIME_STAMP = r"([0-9][-/0-9]+[ T_])?[0-9]{1,2}:[0-9]{2}(:[0-9]{2})?([.,:][0-9]+)?"
_REMEMBERED_LINES = 1000
# TensorFlow logs this while a worker waits for its chief, and logs more once the wait is over.
_WAITS_FOR_CHIEF = "Waiting for model to be ready"


class Workload:
    """One task's work over the last minute."""

    def __init__(self) -> None:
        self._totals: tuple[float, int] | None = None
        self._windows: deque[list[float]] = deque(maxlen=_WINDOWS_IN_A_MINUTE)
        self._lines: deque[str] = deque(maxlen=_REMEMBERED_LINES)

    def has_news(self, last_lines: Iterable[str]) -> bool:
        """Take the end of its output. A task that waits may print one line over and over."""
        lines = {re.sub(_TIME_STAMP, "", line) for line in last_lines}.difference(self._lines)
        self._lines.extend(lines)
        return bool(lines)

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


async def report_busy(
    runs: Collection[TaskRun], cards: Collection[Card], is_busy: Callable[[str], object]
) -> None:
    """Call back for each task that worked in the last window, until none is left."""
    workloads: dict[str, Workload] = defaultdict(Workload)
    while runs:
        busy_gpus = await in_thread(_busy_gpus, cards)
        for run in list(runs):
            if run.processes:
                workload = workloads[run.task.name]
                computes = workload.is_busy(await in_thread(run.processes.work_done))
                prints = workload.has_news(lines := run.output.last_lines())
                # The GPU of a worker that says it is waiting is busy with another's work.
                is_waiting = any(_WAITS_FOR_CHIEF in line for line in lines[-1:])
                if computes or prints or (busy_gpus.intersection(run.task.gpus) and not is_waiting):
                    is_busy(run.task.name)
        await asyncio.sleep(_WINDOW_SECONDS)


def _busy_gpus(cards: Iterable[Card]) -> set[str]:
    return {card.entry for card in cards if (card.read()["utilization"] or 0) >= IDLE_BELOW_PERCENT}
