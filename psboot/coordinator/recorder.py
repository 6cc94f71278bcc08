"""Writes the coordinator's events to the event log and to srun's output, without blocking."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable

from psboot.base import codec
from psboot.base.background_writer import BackgroundWriter
from psboot.base.threads import in_thread
from psboot.protocol import events
from psboot.runs.event_log import EventLog
from psboot.runs.folder import write_atomically
from psboot.runs.metrics import MetricsLog

_MAX_BACKLOG_BYTES = 1024 * 1024
_RETRY_SECONDS = 1
_SLOW_DISK_SECONDS = 60
_SLOW_LAUNCHER_SECONDS = 5


class Recorder:
    """Sends every event to the launcher, and writes the permanent ones to the event log.

    `live` writes bytes to the launcher and returns their number. It never gets more than the
    launcher has room for, because srun would block on a stopped launcher and keep the nodes.
    """

    def __init__(self, launch: str, log: EventLog, live: Callable[[bytes], int]) -> None:
        self.credited_at = 0.0
        self.launch = launch
        self._log, self._write_live = log, live
        self._loop = asyncio.get_running_loop()
        self._log_has_failed = False
        self._sent, self._limit = 0, math.inf
        self._credit = threading.Condition()
        self._to_log = BackgroundWriter(
            self._append, lambda: _RETRY_SECONDS if log.unwritten else None
        )
        self._to_launcher = BackgroundWriter(self._send)
        self._to_vitals = BackgroundWriter(self._replace_vitals)
        self._to_metrics = BackgroundWriter(self._add_metrics)
        # For the run or each trial: when its attempt first reported, and when that was last logged.
        self._progress_times: dict[str, tuple[float, float]] = {}
        self._metrics: dict[str, MetricsLog] = {}

    def record(self, event: events.Event) -> None:
        line = events.Record.now(event, self.launch).line()
        self._to_log.put(line)
        self._to_launcher.put(line)

    def show(self, event: events.Event) -> None:
        """Send an event live only, unless the reader is too far behind to take it."""
        if self._to_launcher.backlog <= _MAX_BACKLOG_BYTES:
            self._to_launcher.put(events.Record.now(event, self.launch).line())

    def progress(self, event: events.Progress) -> None:
        """Keep a sample. The event log gets one each time that the attempt's age is four times as great."""
        now = time.monotonic()
        first, logged = self._progress_times.pop(event.trial, (now, -math.inf))
        if event.is_last or now - logged >= max(1, 3 * (logged - first)):
            logged = now
            self.record(event)
        else:
            self.show(event)
        if not event.is_last:
            self._progress_times[event.trial] = first, logged
        if self._to_metrics.backlog <= _MAX_BACKLOG_BYTES:
            self._to_metrics.put(codec.encode(event) + b"\n")

    def keep_vitals(self, vitals: events.Vitals) -> None:
        """Overwrite the file of task vitals that `status` reads. They would bloat the log."""
        if not self._to_vitals.backlog:
            self._to_vitals.put(events.Record.now(vitals, self.launch).line())

    def credit(self, limit: int) -> None:
        """Allow the live stream up to this byte. May be called from any thread."""
        with self._credit:
            self._limit, self.credited_at = limit, time.monotonic()
            self._credit.notify()

    async def close(self) -> None:
        await in_thread(self._to_log.close, _SLOW_DISK_SECONDS)
        if lines := self._log.unwritten:
            unlogged = events.Unlogged(lines.decode())
            self._to_launcher.put(events.Record.now(unlogged, self.launch).line())
        for writer in (self._to_vitals, self._to_metrics):
            if writer.backlog:
                await in_thread(writer.close, _SLOW_LAUNCHER_SECONDS)
        await in_thread(self._to_launcher.close, _SLOW_LAUNCHER_SECONDS)

    def _append(self, lines: bytes) -> None:
        try:
            self._log.append(lines)
        except OSError as error:
            if not self._log_has_failed:
                warning = f"the event log cannot be written ({error.strerror}); psboot keeps trying"
                self._loop.call_soon_threadsafe(self.record, events.Note(warning))
            self._log_has_failed = True

    def _add_metrics(self, lines: bytes) -> None:
        for line in lines.splitlines():
            event: events.Progress = codec.decode(line, events.Progress)
            number = int(event.trial.rpartition("-")[2]) if event.trial else None
            log = self._metrics.pop(event.trial, None) or MetricsLog(
                self._log.folder.metrics(number)
            )
            log.add(event)
            self._metrics |= {} if event.is_last else {event.trial: log}

    def _replace_vitals(self, line: bytes) -> None:
        with contextlib.suppress(OSError):
            if line:
                write_atomically(self._log.folder.vitals, line)

    def _send(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # The launcher is gone.
            while data:
                with self._credit:
                    self._credit.wait_for(lambda: self._limit > self._sent)
                count = self._write_live(data[: int(min(len(data), self._limit - self._sent))])
                self._sent, data = self._sent + count, data[count:]
