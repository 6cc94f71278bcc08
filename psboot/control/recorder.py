"""Writes the coordinator's events to the log and to srun's output, without ever waiting."""

import asyncio
import queue
import sys
import threading
import time
from collections.abc import Callable

from psboot.node.threads import in_thread
from psboot.runs import events

_MAX_BACKLOG_BYTES = 1024 * 1024


class _Writer:
    """A thread in front of something that may be slow, full or gone."""

    def __init__(self, write: Callable[[bytes], object]) -> None:
        self._queued = self._written = 0
        self._write = write
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    @property
    def backlog(self) -> int:
        return self._queued - self._written

    def put(self, line: bytes) -> None:
        """Queue a line. An empty one ends the thread."""
        self._queued += len(line)
        self._lines.put(line)

    def _run(self) -> None:
        has_failed, lines = False, [b"\n"]
        while all(lines):
            lines = [self._lines.get()]
            lines += [self._lines.get() for _ in range(self._lines.qsize())]
            try:
                self._write(b"".join(lines))
            except OSError as error:
                if not has_failed:
                    print(f"cannot record events: {error}", file=sys.stderr)
                has_failed = True
            self._written += sum(map(len, lines))


class Recorder:
    """Sends every event live, and keeps the lasting ones in the log."""

    def __init__(
        self, launch: str, log: Callable[[bytes], object], live: Callable[[bytes], object]
    ) -> None:
        self._launch = launch
        self._log, self._live = _Writer(log), _Writer(live)
        self._started = time.monotonic()
        self._next_progress = 0.0
        self._unlogged_progress: events.Progress | None = None

    def record(self, event: events.Event) -> None:
        if isinstance(event, events.Outcome) and self._unlogged_progress:
            self.record(self._unlogged_progress)
        line = events.Record.now(event, self._launch).line()
        self._log.put(line)
        self._live.put(line)

    def show(self, event: events.Event) -> bool:
        """Send an event live only. Returns False if the reader is too far behind to take it."""
        if self._live.backlog > _MAX_BACKLOG_BYTES:
            return False
        self._live.put(events.Record.now(event, self._launch).line())
        return True

    def progress(self, event: events.Progress) -> None:
        """Log progress ever more rarely, so that a week of it stays small."""
        now = time.monotonic()
        if now < self._next_progress:
            self._unlogged_progress = event
            self.show(event)
        else:
            self._next_progress = now + min(60, max(1, (now - self._started) / 200))
            self._unlogged_progress = None
            self.record(event)

    async def close(self) -> None:
        self._log.put(b"")
        self._live.put(b"")
        await asyncio.gather(
            in_thread(self._log.thread.join, 60), in_thread(self._live.thread.join, 5)
        )
