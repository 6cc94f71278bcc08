"""The laptop's end of the link: one login with the system's ssh."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from typing import IO, cast

from psboot.base.errors import Refused, Unreachable
from psboot.base.version import VERSION
from psboot.ssh.link import GREETING, HEARTBEAT_SECONDS, Channel, Frame, Link, read_some, write_all
from psboot.ssh.login_problems import login_problem
from psboot.ssh.messages import Terminal
from psboot.ssh.target import Target

# Every login shell reads this line alike. The profile gets no input, so it cannot eat the script.
_REMOTE_LINE = (
    """bash -c 'exec bash -lc "$0" 3<&0 </dev/null 2>&1' """
    """'IFS= read -r -d "" -u 3 psboot_script; eval "$psboot_script"'"""
)
# Ctrl-C goes to the whole foreground group, and ssh must outlive it to pass it on.
_IGNORING_INTERRUPTS = ("/bin/sh", "-c", 'trap "" INT; exec "$@"', "sh")
# These two settings of the user's would take the place of the command, or garble its bytes.
_SSH = ("ssh", "-T", "-o", "RemoteCommand=none")
_LOGOUT_SECONDS = 2
_INTERRUPT_SECONDS = 3 * HEARTBEAT_SECONDS


class ConnectionLostError(Unreachable):
    """The connection has ended before the command did."""


class Connection:
    """A command on the login node, whose output goes to this process's own.

    The login goes on in the background, so the caller may send at once. With `wheel`, the login
    node's psboot is the installer from that wheel.
    """

    def __init__(
        self,
        target: Target,
        terminal: Terminal,
        on_login: Callable[["Connection"], object] = lambda _: None,
        wheel: bytes = b"",
    ) -> None:
        if not shutil.which("ssh"):
            raise Refused("--ssh needs the ssh command, which is not on PATH. Install OpenSSH.")
        pipe = subprocess.PIPE
        argv = [*_IGNORING_INTERRUPTS, *_SSH, target.host, _REMOTE_LINE]
        self._ssh = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0)
        self._input, self._output = (
            cast("IO[bytes]", self._ssh.stdin),
            cast("IO[bytes]", self._ssh.stdout),
        )
        self.link = Link(self._output.fileno(), self._input.fileno())
        self._relayed, own_end = socket.socketpair()
        self.channel, self.target = Channel(own_end), target
        self.is_logged_in = False
        self._status: int | None = None
        self._preamble, self._ssh_errors, self._version = b"", b"", ""
        self._is_over = threading.Event()
        self._error_reader = _started(self._read_ssh_errors)
        self._receiver = _started(lambda: self._receive(on_login))
        self._threads = [self._receiver]
        self._threads.append(_started(lambda: self._send(terminal, wheel)))

    def interrupt(self) -> None:
        """Pass on a Ctrl-C, and give up soon if the login node is silent."""
        self.link.patience = _INTERRUPT_SECONDS
        _started(lambda: self.link.send(Frame.INTERRUPT))

    def forward_input(self) -> None:
        _started(lambda: self.link.forward(0, Frame.INPUT))

    def end_input(self) -> None:
        _started(lambda: self.link.send(Frame.INPUT))

    def update(self, terminal: Terminal) -> None:
        _started(lambda: self.link.send(Frame.TERMINAL, json.dumps(terminal).encode()))

    def wait(self) -> int:
        """Return the command's exit status. Raises Refused or ConnectionLostError."""
        self._receiver.join()
        if self._status is not None:
            return self._status
        if self.is_logged_in:
            raise ConnectionLostError(f"the connection to {self.target.host} was lost")
        self._error_reader.join(_LOGOUT_SECONDS)
        output, errors = (
            text.decode(errors="replace") for text in (self._preamble, self._ssh_errors)
        )
        raise login_problem(self.target, output, errors, self._version)

    def close(self) -> None:
        if self._status is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._ssh.wait(_LOGOUT_SECONDS)
        self._ssh.terminate()
        self._is_over.set()
        self.channel.close()
        self._ssh.wait()
        for thread in self._threads:
            thread.join(_LOGOUT_SECONDS)
        if not any(thread.is_alive() for thread in self._threads):
            for stream in (self._input, self._output, self._relayed):
                stream.close()

    def _send(self, terminal: Terminal, wheel: bytes) -> None:
        with open(os.path.join(os.path.dirname(__file__), "login.sh"), "rb") as script:
            words = [VERSION, self.target.folder, self.target.python, str(len(wheel) or "")]
            header = b"\0".join([script.read(), *map(os.fsencode, words), wheel])
        write_all(self._input.fileno(), header)
        self.link.send(Frame.TERMINAL, json.dumps(terminal).encode())
        self._threads.append(_started(self._send_heartbeats))
        self.link.forward(self._relayed.fileno(), Frame.DATA)
        with contextlib.suppress(OSError):
            self._relayed.shutdown(socket.SHUT_RD)  # Whoever sends on the channel must not wait.

    def _send_heartbeats(self) -> None:
        while not self._is_over.wait(HEARTBEAT_SECONDS) and self.link.send(Frame.HEARTBEAT):
            pass

    def _receive(self, on_login: Callable[["Connection"], object]) -> None:
        try:
            self._version = self._read_greeting()
            self.is_logged_in = self._version == VERSION
            if self.is_logged_in:
                on_login(self)
                self._pass_on(self.link.frames())
        finally:
            if self._status is None and self._version:
                self._ssh.terminate()  # It may wait on a dead network for hours.
            self._is_over.set()
            with contextlib.suppress(OSError):
                self._relayed.shutdown(socket.SHUT_RDWR)

    def _read_greeting(self) -> str:
        """Read past what the login shell prints, and return the version of psboot, or ""."""
        line = b""
        while byte := read_some(self._output.fileno(), 1):
            line += byte
            if byte == b"\n":
                if line.startswith(GREETING):
                    return line.removeprefix(GREETING).decode(errors="replace").strip()
                self._preamble, line = self._preamble[-65536:] + line, b""
        return ""

    def _pass_on(self, frames: Iterator[tuple[int, bytes]]) -> None:
        for kind, payload in frames:
            if kind == Frame.EXIT and payload:
                self._status = payload[0]
                return
            if kind == Frame.DATA:
                write_all(self._relayed.fileno(), payload)
            elif kind in (Frame.OUTPUT, Frame.ERRORS) and not write_all(kind, payload):
                self.link.send(Frame.UNREAD, bytes([kind]))

    def _read_ssh_errors(self) -> None:
        with cast("IO[bytes]", self._ssh.stderr) as stream:
            while chunk := read_some(stream.fileno()):
                self._ssh_errors = self._ssh_errors[-65536:] + chunk
                if os.isatty(2) and not self.is_logged_in:
                    write_all(2, chunk)  # It may say how to give a second factor.


def _started(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread
