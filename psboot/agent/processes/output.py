"""Copies a process's output to its log, keeps the last lines, and passes it to listeners."""

import asyncio
import codecs
import contextlib
import fcntl
import os
import re
import select
import sys
import termios
import time
from collections.abc import Callable, Sequence

from psboot.base.threads import in_background, in_thread
from psboot.runs.hints import TRACEBACK

Listener = Callable[[bytes], object]

_TRACEBACK = TRACEBACK.encode()
_CHUNK = 64 * 1024
_TAIL_BYTES = 16 * 1024
_TAIL_LINES = 60
_SLOW_DISK_SECONDS = 10


class Output:
    """Reads a pipe in a thread of its own. Listeners are called in that thread."""

    def __init__(self, path: str, header: str, warn: Callable[[str], object]) -> None:
        self.listeners: list[Listener] = []
        self.is_active = False
        # When it last began a Python traceback.
        self.raised_at: float | None = None
        self._path = path
        self._header = header
        self._warn = warn
        self._has_warned = self._is_reading = self._is_closed = False
        self._tail = b""
        self._log: int | None = None
        self._reader, self.writer = os.pipe()
        self._wake_reader, self._wake = os.pipe()
        self.inode = os.fstat(self.writer).st_ino
        self._copying = in_background(in_thread(self._copy))

    async def close(self) -> None:
        """Copy what is in the pipe and stop, since a stray child may hold it open for ever."""
        self._is_closed = True
        os.close(self._wake)
        await asyncio.wait([self._copying], timeout=_SLOW_DISK_SECONDS)
        os.close(self.writer)

    def is_drained(self) -> bool:
        """Tell whether the listeners have had all that was written so far."""
        return self._is_closed or not (self._unread_bytes() or self._is_reading)

    def _unread_bytes(self) -> int:
        return int.from_bytes(fcntl.ioctl(self._reader, termios.FIONREAD, bytes(4)), sys.byteorder)

    def last_lines(self) -> tuple[str, ...]:
        lines = self._tail.decode(errors="replace").split("\n")
        # A progress bar redraws its line with carriage returns; keep what a terminal would show.
        shown = (line.rstrip().rpartition("\r")[2][:1000] for line in lines)
        # Python's fault handler ends with a long list of modules, which explains nothing.
        kept = [line for line in shown if line and not line.startswith("Extension modules: ")]
        return _from_last_traceback(kept)

    def _copy(self) -> None:
        self._open_log()
        poller = select.poll()
        poller.register(self._reader, select.POLLIN)
        poller.register(self._wake_reader, select.POLLIN)
        while self._wake_reader not in dict(poller.poll()):
            self._is_reading = True
            self._take(os.read(self._reader, _CHUNK))
            self._is_reading = False
        if left := self._unread_bytes():
            self._take(os.read(self._reader, left))
        for descriptor in (self._reader, self._wake_reader, self._log):
            if descriptor is not None:
                with contextlib.suppress(OSError):
                    os.close(descriptor)

    def _open_log(self) -> None:
        try:
            self._log = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
            if os.fstat(self._log).st_size:
                self._write(self._header.encode())
        except OSError as error:
            self._cannot_write(error)

    def _take(self, chunk: bytes) -> None:
        self.is_active = True
        across_chunks = self._tail[1 - len(_TRACEBACK) :] + chunk[: len(_TRACEBACK) - 1]
        if _TRACEBACK in chunk or _TRACEBACK in across_chunks:
            self.raised_at = time.time()
        self._tail = (self._tail if len(chunk) < _TAIL_BYTES else b"") + chunk[-_TAIL_BYTES:]
        self._tail = self._tail[-_TAIL_BYTES:]
        for listener in self.listeners:
            listener(chunk)
        self._write(chunk)

    def _write(self, chunk: bytes) -> None:
        try:
            while chunk and self._log is not None:
                chunk = chunk[os.write(self._log, chunk) :]
        except OSError as error:
            self._cannot_write(error)

    def _cannot_write(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"output is being lost, and the run goes on: logs/: {error.strerror}")


def _from_last_traceback(lines: Sequence[str]) -> tuple[str, ...]:
    """Keep the end, and before it the exception, which TensorFlow may bury under a long trace."""
    kept = lines[-_TAIL_LINES:]
    raised = [line for line in lines[:-_TAIL_LINES] if re.match(r"[\w.]*(Error|Exception):", line)]
    return (raised[-1], "...", *kept) if raised else tuple(kept)


def match_once(pattern: str, on_match: Callable[[], object]) -> Listener:
    """Return a listener that calls back at the first match, also in a line that came in pieces."""
    regex, unfinished, found = re.compile(pattern, re.MULTILINE), b"", False

    def listen(chunk: bytes) -> None:
        nonlocal unfinished, found
        if not found:
            text = unfinished + chunk.replace(b"\r", b"\n")  # A progress bar ends lines with \r.
            unfinished = text.rpartition(b"\n")[2][-_CHUNK:]
            if found := bool(regex.search(text.decode(errors="replace"))):
                on_match()

    return listen


def echo(show: Callable[[str], object], bytes_per_second: int = 256 * 1024) -> Listener:
    """Return a listener that passes text on, leaving out what no one could read so fast."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    allowance = burst = 4.0 * bytes_per_second
    last, is_skipping = time.monotonic(), False

    def listen(chunk: bytes) -> None:
        nonlocal allowance, last, is_skipping
        now = time.monotonic()
        allowance, last = min(burst, allowance + (now - last) * bytes_per_second), now
        if allowance >= (bytes_per_second if is_skipping else len(chunk)):
            allowance, is_skipping = allowance - len(chunk), False
            show(decoder.decode(chunk))
        elif not is_skipping:
            is_skipping = True
            show("\n[psboot: too much output to show here; the log has all of it]\n")

    return listen
