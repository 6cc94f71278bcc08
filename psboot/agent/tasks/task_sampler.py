"""Sampling the CPU and memory of a node's tasks, and reporting their vitals."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import Callable, Collection, Sequence

from psboot.agent.tasks.task_run import TaskRun
from psboot.base.threads import in_thread
from psboot.protocol.events import Vitals

_REPORT_SECONDS = 1


class TaskSampler:
    """Writes usage/<node>.jsonl. `runs` is the live set of the node's tasks."""

    def __init__(
        self, runs: Collection[TaskRun], path: str, send: Callable[[Vitals], object]
    ) -> None:
        self._runs, self._path, self._send = runs, path, send
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """Wake the sampler, because a task has started or has reported a step."""
        self._woken.set()

    async def run(self, interval: float, report_interval: float) -> None:
        """Sample once in `interval`, and report no more often than once in `report_interval`."""
        due, sent, next_report = 0.0, Vitals(()), 0.0
        while True:
            if not any(task.steps_per_second for task in sent.tasks):  # No task is making steps.
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._woken.wait(), max(0, interval - _REPORT_SECONDS))
            await asyncio.sleep(min(_REPORT_SECONDS, interval))
            self._woken.clear()
            now, started = time.monotonic(), [run for run in self._runs if run.processes]
            # A short task gets samples too.
            is_young = any(not run.meter.is_sampled for run in started)
            if started and (now >= due or is_young):
                due = now + 0.9 * interval
                await in_thread(self._sample, started)
            if now >= next_report:
                earlier, sent = sent, Vitals(tuple(run.meter.vitals() for run in started))
                if started and sent != earlier:
                    next_report = now + report_interval
                    self._send(sent)

    def _sample(self, runs: Sequence[TaskRun]) -> None:
        lines = []
        for run in runs:
            if processes := run.processes:
                memory, seconds = run.meter.sample(processes)
                task = {"time": round(time.time(), 3), "task": run.task.name}
                lines.append(json.dumps(task | {"memory": memory, "cpu_seconds": seconds}) + "\n")
        with contextlib.suppress(OSError):
            os.mkdir(os.path.dirname(self._path))
        with contextlib.suppress(OSError), open(self._path, "a", encoding="utf-8") as file:
            file.writelines(lines)
