"""The agent's end of `psboot.client`: a named pipe in a private folder."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable

from psboot.protocol.events import Note, Progress, TaskReady

_NOTICE = rb"(?m)^(\S+) (\d+) (?:ready|progress (-?\d{1,18}) (-?\d{1,18}))$"
_PAUSE = rb"(?m)^(\S+) \d+ (paused|attached|resumed) (\d{1,9})$"
_WARNING = rb"(?m)^\S+ \d+ warning (.*)$"
# A trainer may report thousands of steps a second; only the latest of them matters.
_BATCH_SECONDS = 0.1


class ClientPipe:
    """Reads the tasks' notices. It delivers the latest of each kind, with all the new steps."""

    def __init__(
        self,
        folder: str,
        deliver: Callable[[TaskReady | Progress, list[int]], object],
        pause: Callable[[str, int, str], object],
        send: Callable[[Note], object],
    ) -> None:
        self._path = os.path.join(folder, "notices")
        self._deliver, self._pause, self._send = deliver, pause, send
        os.mkfifo(self._path, 0o600)
        self._pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        self._loop = asyncio.get_running_loop()
        self._listen()

    def variable(self, task: str, attempt: int) -> dict[str, str]:
        return {"PSBOOT_NOTIFY": f"{task} {attempt}:{self._path}"}

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            latest: dict[tuple[bytes, bytes, bool], tuple[bytes, list[int]]] = {}
            received = os.read(self._pipe, 1024 * 1024)
            for (task, pid), change in {
                (t, p): w for t, w, p in re.findall(_PAUSE, received)
            }.items():
                self._pause(task.decode(errors="replace"), int(pid), change.decode())
            for text in re.findall(_WARNING, received):
                self._send(Note(f"warning: {text.decode(errors='replace')}", is_warning=True))
            for task, attempt, step, total in re.findall(_NOTICE, received):
                steps = latest.get(key := (task, attempt, bool(step)), (b"", []))[1]
                steps += [int(step)] if step else []
                latest[key] = total, steps
            for (task, attempt, _), (total, steps) in latest.items():
                sender = task.decode(errors="replace"), int(attempt)
                notice = Progress(*sender, steps[-1], int(total)) if steps else TaskReady(*sender)
                self._deliver(notice, steps)

    def _listen(self) -> None:
        self._loop.add_reader(self._pipe, self._read)

    def _read(self) -> None:
        self._loop.remove_reader(self._pipe)
        self._loop.call_later(_BATCH_SECONDS, self._listen)
        self.drain()
