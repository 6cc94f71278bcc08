"""A run's event log, for a process that decides about its life while no agent runs."""

import time

from psboot.base.errors import RETRY_SECONDS, Refused
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import RunFolder
from psboot.runs.view import RunView
from psboot.spec.settings import Settings


class JobLog:
    """A `Journal` that waits up to `patience` seconds for a full disk, and then raises Refused."""

    def __init__(self, settings: Settings, folder: RunFolder, patience: float = 0) -> None:
        self.settings, self.folder, self._patience = settings, folder, patience
        self._log = EventLog(folder, settings.submission)
        self.view = RunView(self._log.read())

    def catch_up(self) -> None:
        self.view.update(self._log.read())

    def log(self, event: events.Event, turn: int | None = None) -> None:
        lines, deadline = self._log.record(event, turn).line(), time.monotonic() + self._patience
        while True:
            try:
                self._log.append(lines)
                break
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise Refused(f"cannot write the event log: {error.strerror}") from None
            lines = b""  # The log keeps what it could not write.
            time.sleep(RETRY_SECONDS)
        self.catch_up()
