"""The debugger behind `breakpoint()`. It waits on a Unix socket for `psboot attach`."""

import contextlib
import os
import pdb
import socket
from typing import Any


def _notify(state: str) -> None:
    sender, _, pipe = os.environ["PSBOOT_NOTIFY"].partition(":")
    with contextlib.suppress(OSError), open(pipe, "w", encoding="utf-8") as file:
        file.write(f"{sender} {state} {os.getpid()}\n")


class _Terminal:
    """The debugger's input and output. When one user disconnects, it waits for the next."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._peer: Any = None
        self._since_last_command = ""

    def write(self, text: str) -> None:
        self._since_last_command += text
        if self._peer:
            with contextlib.suppress(OSError):
                self._peer.write(text.encode(errors="replace"))

    def report_wait(self) -> None:
        _notify("attached" if self._peer else "paused")

    def flush(self) -> None:
        """Nothing is buffered."""

    def readline(self) -> str:
        while True:
            if self._peer is None:
                self._wait_for_attach()
            with contextlib.suppress(OSError):
                if line := self._peer.readline():
                    self._since_last_command = ""
                    return str(line.decode(errors="replace"))
            self.disconnect()
            self.report_wait()

    def disconnect(self) -> None:
        if self._peer:
            self._peer.close()
        self._peer = None

    def _wait_for_attach(self) -> None:
        scratch = os.path.dirname(os.environ["PSBOOT_NOTIFY"].partition(":")[2])
        folder = os.open(scratch, os.O_RDONLY)
        # A socket's path must be short.
        path = f"/proc/self/fd/{folder}/prompt-{os.getpid()}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.settimeout(None)
            listener.bind(path)
            try:
                listener.listen()
                with listener.accept()[0] as connection:
                    connection.settimeout(None)
                    self._peer = connection.makefile("rwb", buffering=0)
            finally:
                os.unlink(path)
                os.close(folder)
        self.report_wait()
        earlier, self._since_last_command = self._since_last_command, ""
        self.write(earlier)


class RemotePrompt(pdb.Pdb):
    """A pdb that tells the agent when it waits, so that status shows it and no hang is declared."""

    def __init__(self) -> None:
        self._terminal = _Terminal()
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True, readrc=False)  # type: ignore[arg-type]
        self.use_rawinput = False

    def preloop(self) -> None:
        self._terminal.report_wait()
        super().preloop()

    def postloop(self) -> None:
        _notify("resumed")

    def set_continue(self) -> None:
        super().set_continue()
        if not self.breaks:
            self._terminal.disconnect()
