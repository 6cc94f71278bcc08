"""The agent's end of `psboot.client`: a named pipe in a private folder."""

import asyncio
import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from psboot.base import codec
from psboot.protocol.events import Note

_READY = rb"(?m)^(\S+) (\d+) ready$"
# The trainer's environment may have an earlier psboot, which sends no metrics.
_PROGRESS = rb"(?m)^(\S+) (\d+) progress (-?\d{1,18}) (-?\d{1,18})(?: (\{.*\}))?$"
_PAUSE = rb"(?m)^(\S+) \d+ (paused|attached|resumed) (\d{1,9})$"
_DEATH = rb"(?m)^(\S+) \d+ died (\d{1,9})$"
_WARNING = rb"(?m)^\S+ \d+ warning (.*)$"
# A trainer may report thousands of steps a second; only the first and the latest of them matter.
_BATCH_SECONDS, _LATEST_REPORTS = 0.1, 8

# A step, its total, and the metrics.
Report = tuple[int, int, dict[str, float]]


class Listener(Protocol):
    """Takes the notices of a node's tasks."""

    def take_ready(self, task: str, attempt: int) -> None: ...

    def take_progress(self, task: str, steps: list[int], reports: list[Report]) -> None: ...

    def take_pause(self, task: str, pid: int, change: str) -> None: ...

    def take_death(self, task: str, pid: int) -> None: ...


class ClientPipe:
    """Reads the tasks' notices in batches."""

    def __init__(self, folder: str, listener: Listener, send: Callable[[Note], object]) -> None:
        self._path = os.path.join(folder, "notices")
        self._listener, self._send = listener, send
        os.mkfifo(self._path, 0o600)
        self._pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        self._loop = asyncio.get_running_loop()
        self._listen()

    def variable(self, task: str, attempt: int) -> dict[str, str]:
        return {"PSBOOT_NOTIFY": f"{task} {attempt}:{self._path}"}

    def drain(self) -> None:
        try:
            received = os.read(self._pipe, 1024 * 1024)
        except BlockingIOError:
            return
        for (task, pid), change in {(t, p): c for t, c, p in re.findall(_PAUSE, received)}.items():
            self._listener.take_pause(task.decode(errors="replace"), int(pid), change.decode())
        for task, pid in re.findall(_DEATH, received):
            self._listener.take_death(task.decode(errors="replace"), int(pid))
        for text in re.findall(_WARNING, received):
            self._send(Note(f"warning: {text.decode(errors='replace')}", is_warning=True))
        for task, attempt in dict.fromkeys(re.findall(_READY, received)):
            self._listener.take_ready(task.decode(errors="replace"), int(attempt))
        by_task = defaultdict(list)
        for task, _, *report in re.findall(_PROGRESS, received):
            by_task[task.decode(errors="replace")].append(report)
        for name, reports in by_task.items():
            kept = [reports[0], *reports[1:][-_LATEST_REPORTS:]]
            with contextlib.suppress(ValueError):
                parsed = [
                    (int(step), int(total), codec.decode(metrics or b"{}", dict[str, float]))
                    for step, total, metrics in kept
                ]
                self._listener.take_progress(name, [int(report[0]) for report in reports], parsed)

    def _listen(self) -> None:
        self._loop.add_reader(self._pipe, self._read)

    def _read(self) -> None:
        self._loop.remove_reader(self._pipe)
        self._loop.call_later(_BATCH_SECONDS, self._listen)
        self.drain()
