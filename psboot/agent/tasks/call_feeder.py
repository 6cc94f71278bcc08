"""Gives an Executor's worker one call after another, and sends the results on."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from psboot.base.threads import in_background
from psboot.protocol.calls import PART_BYTES, Part, Results, ToCaller, WorkerLeft, WorkerReady
from psboot.protocol.worker_frames import HEADER, LEAVING

# While calls wait, results are sent together at this interval.
_BATCH_SECONDS = 0.05
# Behind a call that has run for this long, the others go back, for other workers to take.
_RETURN_SECONDS = 0.2


class CallFeeder:
    """The calls of one worker. It gets one at a time, so the call that a crash costs is known."""

    def __init__(
        self, worker: str, writer: asyncio.StreamWriter, send: Callable[[ToCaller], object]
    ) -> None:
        self._worker, self._writer, self._send = worker, writer, send
        self._loop = asyncio.get_running_loop()
        self._arriving: list[bytes] = []
        self._waiting: deque[tuple[int, list[bytes]]] = deque()
        self._running: int | None = None
        self._began = 0.0
        self._results: list[Part] = []
        self._result_bytes = 0
        self._timer: asyncio.TimerHandle | None = None
        self._is_leaving = False

    async def serve(self, reader: asyncio.StreamReader, ended: "asyncio.Future[None]") -> None:
        """Read results until the worker's task has `ended`, and then report its unfinished call."""
        self._send(WorkerReady(self._worker))
        reading = in_background(self._read_results(reader))
        await asyncio.wait([ended])
        reading.cancel()
        self._waiting.clear()
        self._flush()
        self._send(WorkerLeft(self._worker, self._running))

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            self._arriving.append(part.data)
            if part.is_last:
                self._waiting.append((part.call, self._arriving))
                self._arriving = []
        self._feed()

    def _feed(self) -> None:
        while self._waiting and self._running is None and not self._is_leaving:
            call, pieces = self._waiting.popleft()
            self._writer.writelines([HEADER.pack(call, sum(map(len, pieces))), *pieces])
            if call >= 0:
                self._running, self._began = call, self._loop.time()
        if self._waiting and not (self._timer or self._is_leaving):
            self._timer = self._loop.call_later(_BATCH_SECONDS, self._check_waiting)

    async def _read_results(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                call, left = HEADER.unpack(await reader.readexactly(HEADER.size))
                if call == LEAVING:
                    self._is_leaving = True
                    continue
                while left > PART_BYTES:
                    self._collect(Part(call, await reader.readexactly(PART_BYTES), is_last=False))
                    left -= PART_BYTES
                data, seconds = await reader.readexactly(left), self._loop.time() - self._began
                self._collect(Part(call, data, seconds=round(seconds, 6)))
                self._running = None
                self._feed()
                if not self._waiting:
                    self._flush()
        self._is_leaving = True

    def _collect(self, part: Part) -> None:
        self._results.append(part)
        self._result_bytes += part.size
        if self._result_bytes >= PART_BYTES:
            self._flush()

    def _check_waiting(self) -> None:
        self._timer, returned = None, []
        if self._loop.time() > self._began + _RETURN_SECONDS:
            returned = [call for call, _ in self._waiting if call >= 0]
            # The caller counts on the worker's having what it was sent to keep.
            self._waiting = deque(entry for entry in self._waiting if entry[0] < 0)
        self._flush(returned)
        self._feed()

    def _flush(self, returned: Sequence[int] = ()) -> None:
        if self._results or returned:
            self._send(Results(self._worker, self._results, tuple(returned)))
            self._results, self._result_bytes = [], 0
