"""The login node's end of the link: runs a command, and joins its streams to the laptop's.

`psboot install` runs this on a login node that has only the standard library.
"""

import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import struct
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from typing import NoReturn

from psboot.base.version import VERSION
from psboot.ssh.link import GREETING, HEARTBEAT_SECONDS, Channel, Frame, Link, read_some, write_all
from psboot.ssh.messages import Terminal

# How long a command may take to finish once the laptop is gone.
_FINISH_SECONDS = 600


def serve(laptops_version: str, command: Callable[[Channel], int]) -> int:
    """Run `command` in a child process, and return its status there.

    Once the laptop is gone, the child gets SIGHUP. That ends it, unless it has asked to finish.
    """
    os.write(1, b"\n" + GREETING + VERSION.encode() + b"\n")
    link = Link(os.dup(0), os.dup(1))
    frames = link.frames()
    if laptops_version != VERSION or not (first := next(frames, None)):
        return 2
    terminal = Terminal(*json.loads(first[1]))
    ours, theirs = _streams(terminal)
    if child := os.fork():
        for descriptor in set(theirs.values()):
            os.close(descriptor)
        _Relay(link, child, ours).run(frames)
    os.setsid()
    for number in range(3):
        os.dup2(theirs[Frame(number)], number)
    data = theirs[Frame.DATA]
    os.closerange(3, data)
    os.closerange(data + 1, 256)
    if terminal.is_interactive:
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    os.environ.update(terminal.variables)
    sys.stdout.reconfigure(line_buffering=bool(terminal.size))  # type: ignore[union-attr]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    leave_with_laptop()
    try:
        return command(Channel(socket.socket(fileno=data)))
    except (EOFError, KeyboardInterrupt):
        return 130


def finish_without_laptop() -> None:
    """Let the command go on if the connection is lost, so that it leaves nothing half done."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def leave_with_laptop() -> None:
    def leave(number: int, _frame: object) -> NoReturn:
        finish_without_laptop()  # The signal comes again, and must not break into the clean-up.
        sys.exit(128 + number)

    signal.signal(signal.SIGHUP, leave)


def _streams(terminal: Terminal) -> tuple[dict[Frame, int], dict[Frame, int]]:
    """Return the relay's and the command's descriptor of each stream."""
    ours: dict[Frame, int] = {}
    theirs: dict[Frame, int] = {}
    ours[Frame.OUTPUT], theirs[Frame.OUTPUT] = os.openpty() if terminal.size else os.pipe()
    _resize(ours[Frame.OUTPUT], terminal)
    if terminal.is_interactive:
        ours[Frame.INPUT], theirs[Frame.INPUT] = os.dup(ours[Frame.OUTPUT]), theirs[Frame.OUTPUT]
    else:
        theirs[Frame.INPUT], ours[Frame.INPUT] = os.pipe()
        if terminal.size:
            tty.setraw(theirs[Frame.OUTPUT])  # The laptop's terminal converts the line ends.
    if terminal.is_merged:
        theirs[Frame.ERRORS] = theirs[Frame.OUTPUT]
    else:
        ours[Frame.ERRORS], theirs[Frame.ERRORS] = os.pipe()
    ours[Frame.DATA], theirs[Frame.DATA] = (end.detach() for end in socket.socketpair())
    return ours, theirs


def _resize(descriptor: int, terminal: Terminal) -> None:
    if terminal.size:
        with contextlib.suppress(OSError):
            fcntl.ioctl(descriptor, termios.TIOCSWINSZ, struct.pack("4H", *terminal.size, 0, 0))


class _Relay:
    """Passes frames to and from the command, until it has ended."""

    def __init__(self, link: Link, child: int, streams: dict[Frame, int]) -> None:
        self._link, self._child, self._streams = link, child, streams
        self._unread: set[int] = set()
        self._is_over = threading.Event()

    def run(self, frames: Iterator[tuple[int, bytes]]) -> NoReturn:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It leads into the stream of frames.
        signal.signal(signal.SIGHUP, lambda *_: self._is_over.set())
        exited, on_exit = os.pipe()
        sender = threading.Thread(target=self._send_output, args=(exited,), daemon=True)
        sender.start()
        for work, arguments in ((self._take_input, [frames]), (self._hang_up, [])):
            threading.Thread(target=work, args=arguments, daemon=True).start()
        # The child is left a zombie, so that its group's id cannot go to a stranger.
        end = os.waitid(os.P_PID, self._child, os.WEXITED | os.WNOWAIT)
        os.close(on_exit)
        while sender.is_alive() and not self._is_over.is_set():
            sender.join(HEARTBEAT_SECONDS)
        self._signal(signal.SIGHUP)
        if end and not self._is_over.is_set():
            status = end.si_status + (0 if end.si_code == os.CLD_EXITED else 128)
            self._link.send(Frame.EXIT, bytes([status]))
        os._exit(0)

    def _take_input(self, frames: Iterator[tuple[int, bytes]]) -> None:
        for kind, payload in frames:
            if kind in (Frame.INPUT, Frame.DATA) and payload:
                write_all(self._streams[Frame(kind)], payload)
            elif kind == Frame.INPUT:
                os.close(self._streams[Frame.INPUT])
            elif kind == Frame.INTERRUPT:
                self._signal(signal.SIGINT)
            elif kind == Frame.TERMINAL:
                _resize(self._streams[Frame.OUTPUT], Terminal(*json.loads(payload)))
            elif kind == Frame.UNREAD:
                self._unread.update(payload)
        self._is_over.set()

    def _send_output(self, exited: int) -> None:
        kinds = {fd: kind for kind, fd in self._streams.items() if kind != Frame.INPUT}
        while (ready := select.select([*kinds, exited], [], [], HEARTBEAT_SECONDS)[0]) != [exited]:
            is_heard = bool(ready) or self._link.send(Frame.HEARTBEAT)
            for descriptor in kinds.keys() & ready:
                if (chunk := read_some(descriptor)) and kinds[descriptor] not in self._unread:
                    is_heard = self._link.send(kinds[descriptor], chunk)
                elif kinds.pop(descriptor) in self._unread:
                    os.close(descriptor)  # The command sees a broken pipe, as it would here.
            if not is_heard:
                self._is_over.set()

    def _hang_up(self) -> None:
        self._is_over.wait()
        with (
            contextlib.suppress(OSError),
            socket.socket(fileno=os.dup(self._streams[Frame.DATA])) as data,
        ):
            data.shutdown(socket.SHUT_RDWR)
        # A command that waits to write must get an error, or it could not exit.
        for kind in self._streams.keys() & {Frame.OUTPUT, Frame.ERRORS} - self._unread:
            os.dup2(2, self._streams[kind])
        deadline = time.monotonic() + _FINISH_SECONDS
        while True:
            self._signal(signal.SIGHUP if time.monotonic() < deadline else signal.SIGKILL)
            time.sleep(1)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._child, number)
