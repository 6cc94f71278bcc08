"""Writes to a slow destination from a thread, so that the caller never waits."""

import queue
import threading
from collections.abc import Callable


class BackgroundWriter:
    """Calls `write` with the queued bytes, or with b"" after `retry()` seconds without any."""

    def __init__(
        self, write: Callable[[bytes], object], retry: Callable[[], float | None] = lambda: None
    ) -> None:
        self._queued = self._written = 0
        self._write, self._retry = write, retry
        self._pieces: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        return self._queued - self._written

    def put(self, data: bytes) -> None:
        self._queued += len(data)
        self._pieces.put(data)

    def close(self, timeout: float | None = None) -> bool:
        """Wait until everything is written. Return False if `timeout` passes first."""
        self._pieces.put(None)
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        pieces: list[bytes | None] = []
        while None not in pieces:
            try:
                pieces = [self._pieces.get(timeout=self._retry())]
            except queue.Empty:
                pieces = []
            pieces += [self._pieces.get() for _ in range(self._pieces.qsize())]
            data = b"".join(filter(None, pieces))
            self._write(data)
            self._written += len(data)
