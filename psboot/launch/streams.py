"""Lines from several processes, and signals, in one wait."""

import os
import selectors
import signal
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Line(NamedTuple):
    """A line from the process numbered `source`. `text` is None when its stderr has closed."""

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

    @property
    def open(self) -> bool:
        return bool(self._unfinished)

    def wake_on(self, descriptor: int) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ)

    def read(self, timeout: float) -> Iterator[Line]:
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                continue
            source, is_stderr = key.data
            chunk = os.read(key.fd, 1024 * 1024)
            *lines, self._unfinished[key.fd] = (self._unfinished[key.fd] + chunk).split(b"\n")
            yield from (Line(source, is_stderr, line) for line in lines)
            if not chunk:
                self._selector.unregister(key.fileobj)
                if rest := self._unfinished.pop(key.fd):
                    yield Line(source, is_stderr, rest)
                if is_stderr:
                    yield Line(source, is_stderr, None)


class Signals:
    """Keeps signals for the main loop, since a handler can interrupt anything."""

    def __init__(self, numbers: Iterable[int]) -> None:
        self.descriptor, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        for number in numbers:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda _number, _frame: None)

    def take(self) -> bytes:
        """Return the numbers of the signals that came since the last call."""
        try:
            return os.read(self.descriptor, 256)
        except BlockingIOError:
            return b""
