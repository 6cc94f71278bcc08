"""Waits for output lines from several processes and for signals at the same time."""

import contextlib
import fcntl
import os
import selectors
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

_F_SETPIPE_SZ, _F_GETPIPE_SZ = 1031, 1032
_PIPE_BYTES = 1024 * 1024


class Line(NamedTuple):
    """A line from the process with index `source`. `text` is None when its stderr has closed."""

    source: int
    is_stderr: bool
    text: bytes | None


class Streams:
    """Reads the stdout and stderr of `processes`."""

    def __init__(self, processes: Sequence["subprocess.Popen[bytes]"]) -> None:
        self._selector = selectors.DefaultSelector()
        self._unfinished: dict[int, bytes] = {}
        for index, process in enumerate(processes):
            for stream in filter(None, (process.stdout, process.stderr)):
                self._selector.register(
                    stream, selectors.EVENT_READ, (index, stream is process.stderr)
                )
                self._unfinished[stream.fileno()] = b""
        # For flow control of the coordinator's stdout: the bytes read so far, and the bytes that it
        # can write beyond those without blocking.
        self.live_bytes = self.live_room = 0
        for stream in filter(None, (processes[0].stderr, processes[0].stdout)):
            with contextlib.suppress(OSError):  # The user's pipe memory quota may be used up.
                fcntl.fcntl(stream, _F_SETPIPE_SZ, _PIPE_BYTES)
            # Writes that do not fill a page can waste up to half of it.
            self.live_room = fcntl.fcntl(stream, _F_GETPIPE_SZ) // 2

    @property
    def open(self) -> bool:
        return bool(self._unfinished)

    def wake_on(self, descriptor: int) -> None:
        """Make `read` also return when this descriptor becomes readable."""
        self._selector.register(descriptor, selectors.EVENT_READ)

    def read(self, timeout: float) -> Iterator[Line]:
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                continue
            source, is_stderr = key.data
            chunk = os.read(key.fd, 1024 * 1024)
            self.live_bytes += len(chunk) if key.data == (0, False) else 0
            *lines, self._unfinished[key.fd] = (self._unfinished[key.fd] + chunk).split(b"\n")
            yield from (Line(source, is_stderr, line) for line in lines)
            if not chunk:
                self._selector.unregister(key.fileobj)
                if rest := self._unfinished.pop(key.fd):
                    yield Line(source, is_stderr, rest)
                if is_stderr:
                    yield Line(source, is_stderr, None)


class Signals:
    """Queues signals in a pipe for the main loop, because a handler could interrupt any code."""

    def __init__(self) -> None:
        self.descriptor, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._earlier: dict[int, Any] = {}

    def catch(self, numbers: Iterable[int]) -> None:
        signal.set_wakeup_fd(self._writer)
        self._earlier = {number: signal.getsignal(number) for number in numbers}
        for number in self._earlier:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda _number, _frame: None)

    def restore(self) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)

    def take(self) -> bytes:
        """Return the numbers of the signals that came since the last call."""
        try:
            return os.read(self.descriptor, 256)
        except BlockingIOError:
            return b""
