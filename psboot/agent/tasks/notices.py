"""The agent's end of `psboot.client`: a named pipe in a private folder."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable

from psboot.protocol.events import Progress, TaskReady

_NOTICE = re.compile(rb"^(\S+) (\d+) (?:ready|progress (-?\d{1,18}) (-?\d{1,18}))$", re.MULTILINE)
# A trainer may report thousands of steps a second; only the latest of them matters.
_BATCH_SECONDS = 0.1


class Notices:
    """Reads what tasks send, and passes on the latest of each kind."""

    def __init__(self, folder: str, deliver: Callable[[TaskReady | Progress], object]) -> None:
        self._path = os.path.join(folder, "notices")
        self._deliver = deliver
        os.mkfifo(self._path, 0o600)
        self._pipe = os.open(self._path, os.O_RDWR | os.O_NONBLOCK)
        self._loop = asyncio.get_running_loop()
        self._listen()

    def variable(self, task: str, attempt: int) -> dict[str, str]:
        return {"PSBOOT_NOTIFY": f"{task} {attempt}:{self._path}"}

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            found = _NOTICE.findall(os.read(self._pipe, 1024 * 1024))
            latest = {(notice[0], bool(notice[2])): notice for notice in found}
            for task, attempt, step, total in latest.values():
                sender = task.decode(errors="replace"), int(attempt)
                self._deliver(
                    Progress(*sender, int(step), int(total)) if step else TaskReady(*sender)
                )

    def _listen(self) -> None:
        self._loop.add_reader(self._pipe, self._read)

    def _read(self) -> None:
        self._loop.remove_reader(self._pipe)
        self._loop.call_later(_BATCH_SECONDS, self._listen)
        self.drain()
